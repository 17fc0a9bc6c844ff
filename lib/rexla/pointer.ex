defmodule Rexla.Pointer do
  @moduledoc false
  # Buffers to and from `Nx.Pointer`, in EXLA's forms. docs/internals/pointers.md says who owns the memory.

  import Rexla.Remote, only: [is_remote: 1]
  alias Rexla.{Buffer, Client, Collector, Freed, Native, Options}

  @spec from_buffer(Buffer.t(), keyword()) :: Nx.Pointer.t()
  def from_buffer(buffer, _opts) when is_remote(buffer) do
    raise ArgumentError,
          "a tensor of the node #{node(buffer.ref)} has no pointer here. " <>
            "Call Nx.to_pointer/2 there, or Nx.backend_copy/2 first"
  end

  def from_buffer(%Buffer{ref: ref, client: client} = buffer, opts) do
    opts = Keyword.validate!(opts, mode: :local, permissions: 0o400)
    permissions = opts[:permissions]

    if permissions not in 0..0o7777 do
      raise ArgumentError,
            ":permissions must be an integer from 0 to 0o7777, got: #{inspect(permissions)}"
    end

    Freed.check!([{"the tensor to point to", buffer}])
    pointer = %Nx.Pointer{kind: opts[:mode], data_size: bytes!({buffer.type, buffer.shape})}

    case Options.choice!(opts[:mode], :mode, [:local, :ipc]) do
      :local ->
        %{pointer | address: Native.ok!(Native.buffer_to_pointer(ref, nil))}

      :ipc ->
        handle = Collector.call!(fn -> Native.buffer_to_pointer(ref, permissions) end)
        %{pointer | handle: handle, address: if(client.platform == :cuda, do: client.device_id)}
    end
  end

  @spec to_buffer(Nx.Pointer.t(), {Buffer.type(), Buffer.shape()}, Client.t()) :: Buffer.t()
  def to_buffer(pointer, spec, client) do
    {place, bytes} = {place!(pointer), bytes!(spec)}

    if pointer.data_size != bytes do
      raise ArgumentError,
            "invalid pointer data_size for shape, expected: #{bytes}, " <>
              "got: #{inspect(pointer.data_size)}"
    end

    fn -> Native.buffer_from_pointer(client.ref, place, spec) end
    |> Collector.call!()
    |> Buffer.adopt(spec, client)
  end

  defp place!(%Nx.Pointer{kind: :local, address: address}) when is_integer(address), do: address
  defp place!(%Nx.Pointer{kind: :ipc, handle: handle}) when is_binary(handle), do: handle

  defp place!(other) do
    raise ArgumentError,
          "expected an Nx.Pointer of kind :local with an address, or of kind :ipc with a " <>
            "handle, got: #{inspect(other)}"
  end

  defp bytes!({{_, bits} = type, _shape}) when bits < 8 do
    raise ArgumentError,
          "a tensor of type #{inspect(type)} has no pointer, as its layout on a device is " <>
            "Rexla's own. Convert it to 8 bits with Nx.as_type/2"
  end

  defp bytes!(spec), do: Buffer.bytes(spec)
end
