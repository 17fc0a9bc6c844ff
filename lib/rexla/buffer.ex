defmodule Rexla.Buffer do
  @moduledoc """
  A tensor's bytes on a device. They never change.

  Elements are little-endian and in row-major order. Types and shapes are written as in Nx:
  `{:f, 32}` and `{2, 3}`. Integers of 2 and 4 bits come and go as bitstrings, packed high bits
  first. The memory is freed when the buffer is garbage collected or given to `deallocate/1`.

  ## Examples

      iex> buffer = Rexla.Buffer.from_binary(<<1, 2, 3>>, {:u, 8}, {3})
      iex> Rexla.Buffer.to_binary(buffer)
      <<1, 2, 3>>

  """

  alias Rexla.{Client, Collector, Freed, Native, Options, Packing}

  @derive {Inspect, only: [:type, :shape, :client]}
  @enforce_keys [:type, :shape, :client, :device_id, :ref]
  defstruct [:deferred | @enforce_keys]

  @typedoc "An element's kind and its bits."
  @type type ::
          {:s | :u, 2 | 4 | 8 | 16 | 32 | 64}
          | {:f, 8 | 16 | 32 | 64}
          | {:f8_e4m3fn, 8}
          | {:bf, 16}
          | {:c, 64 | 128}
  @typedoc "The length of each axis."
  @type shape :: tuple()
  @type t :: %__MODULE__{
          type: type(),
          shape: shape(),
          client: Client.t(),
          device_id: non_neg_integer(),
          ref: reference(),
          deferred: {module(), term()} | nil
        }

  @doc """
  Copies `binary` to the device that `opts` name. See `Rexla.Client` for them.
  """
  @spec from_binary(bitstring(), type(), shape(), keyword()) :: t()
  def from_binary(binary, type, shape, opts \\ []) when is_bitstring(binary) do
    spec = {type, shape}
    place(Packing.to_device(binary, spec), spec, Client.fetch!(opts))
  end

  @doc """
  Returns the bytes, once the device has computed them. On the host this makes no copy, unless
  the elements must be packed, or a limit leaves out so many that the binary should not keep them alive.

  ## Options

    * `:limit` - the most elements to read
  """
  @spec to_binary(t(), keyword()) :: bitstring()
  def to_binary(%__MODULE__{} = buffer, opts \\ []) do
    %{ref: ref, type: type, shape: shape} = stored(buffer)

    elements =
      case opts[:limit] do
        nil -> Tuple.product(shape)
        limit when is_integer(limit) and limit >= 0 -> min(limit, Tuple.product(shape))
        other -> Options.refuse!(other, :limit, "an integer from 0 up")
      end

    ref |> read(elements * Packing.element_bytes(type)) |> Packing.from_device(type)
  rescue
    error in ArgumentError ->
      Freed.reraise!(error, __STACKTRACE__, fn -> [{"the tensor to read", buffer}] end)
  end

  @doc """
  Returns a buffer with the same contents on the device that `opts` name.

  On the same device the two share their memory, and either can be deallocated without the other.
  """
  @spec copy(t(), keyword()) :: t()
  def copy(%__MODULE__{} = buffer, opts \\ []) do
    place(stored(buffer).ref, {buffer.type, buffer.shape}, Client.fetch!(opts))
  rescue
    error in ArgumentError ->
      Freed.reraise!(error, __STACKTRACE__, fn -> [{"the tensor to copy", buffer}] end)
  end

  @doc """
  Gives up the buffer's memory. Any later use of the buffer raises.

  Runs that have started and binaries that were read are not affected.

  ## Examples

      iex> buffer = Rexla.Buffer.from_binary(<<7>>, {:u, 8}, {})
      iex> {Rexla.Buffer.deallocate(buffer), Rexla.Buffer.deallocate(buffer)}
      {:ok, :already_deallocated}

  """
  @spec deallocate(t()) :: :ok | :already_deallocated
  def deallocate(%__MODULE__{deferred: {module, _}} = buffer),
    do: deallocate(module.abandon(buffer))

  def deallocate(%__MODULE__{ref: ref}), do: Native.ok!(Native.buffer_deallocate(ref))

  # The backend may put off computing a buffer. Then `:deferred` has the module that will, with a
  # note of its own, and only the `:ref` of what this returns is one that native code takes.
  @doc false
  @spec stored(t()) :: t()
  def stored(%__MODULE__{deferred: {module, _}, ref: ref} = buffer) when node(ref) == node(),
    do: module.store(buffer)

  def stored(%__MODULE__{} = buffer), do: buffer

  @doc false
  @spec place(bitstring() | reference(), {type(), shape()}, Client.t()) :: t()
  def place(source, spec, client) do
    fn ->
      with {:ok, :dirty_io} <- Native.buffer_place(client.ref, source, spec) do
        Native.buffer_place_dirty(client.ref, source, spec)
      end
    end
    |> Collector.call!()
    |> adopt(spec, client)
  end

  @doc false
  @spec adopt(reference(), {type(), shape()}, Client.t()) :: t()
  def adopt(ref, {type, shape} = spec, client) do
    Collector.count(bytes(spec), client)
    %__MODULE__{type: type, shape: shape, client: client, device_id: client.device_id, ref: ref}
  end

  @doc false
  @spec bytes({type(), shape()}) :: non_neg_integer()
  def bytes({type, shape}), do: Tuple.product(shape) * Packing.element_bytes(type)

  defp read(ref, bytes) do
    with :dirty_io <- Native.ok!(Native.buffer_read(ref, bytes)) do
      Collector.call!(fn -> Native.buffer_read_dirty(ref, bytes) end)
    end
  end
end
