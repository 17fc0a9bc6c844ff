defmodule Rexla.Freed do
  @moduledoc false
  # Errors that name a buffer which was used after it was deallocated or donated.
  #
  # The native side knows only that some buffer is gone. Whoever knows what the user calls its
  # buffers rescues that error and asks about each, so a call that succeeds pays nothing.

  alias Rexla.{Buffer, Format, Native}

  @typedoc "What the user calls each value. Those that hold no buffer of this node are passed over."
  @type named :: Enumerable.t({String.t(), term()})

  @unnamed %{
    "the buffer has been deallocated" => :deallocated,
    "the buffer has been donated" => :donated
  }

  @doc """
  Raises `error` again. If it is about a freed buffer and does not say which, it then names the
  first that fits of those that `named` gives.
  """
  @spec reraise!(Exception.t(), Exception.stacktrace(), (-> named())) :: no_return()
  def reraise!(error, stacktrace, named) do
    fate = @unnamed[error.message]
    reraise (fate && find(named.(), [fate])) || error, stacktrace
  end

  @doc "Raises if any of `named` is freed. It costs a NIF call for each, so it is for slow paths."
  @spec check!(named()) :: :ok
  def check!(named) do
    if error = find(named, Map.values(@unnamed)), do: raise(error), else: :ok
  end

  @spec freed?(term()) :: boolean()
  def freed?(value), do: fate(buffer(value)) != nil

  @doc "Names the arguments of an eager op, counting from 1 as Nx does."
  @spec operands(atom() | String.t(), [term()]) :: named()
  # Most callers of `Nx.dot` give no axes, which the backend gets between the two tensors.
  def operands(:dot, args), do: operands("dot", Enum.reject(args, &is_list/1))

  def operands(op, args) do
    Enum.flat_map(Enum.with_index(args, 1), fn
      {list, at} when is_list(list) ->
        Enum.with_index(list, &{"argument #{at}[#{&2}] of #{op}", &1})

      {value, at} ->
        [{"argument #{at} of #{op}", value}]
    end)
  end

  defp find(named, fates) do
    Enum.find_value(named, fn {name, value} ->
      buffer = buffer(value)
      fate = fate(buffer)

      if fate in fates do
        spec = Format.tensor({buffer.type, buffer.shape})
        ArgumentError.exception("#{name} (#{spec}) has been #{cause(fate)}")
      end
    end)
  end

  defp fate(%Buffer{deferred: {module, _}, ref: ref} = buffer) when node(ref) == node(),
    do: fate(module.peek(buffer))

  defp fate(%Buffer{ref: ref}) when node(ref) == node(), do: Native.ok!(Native.buffer_fate(ref))
  defp fate(_other), do: nil

  defp buffer(%{data: %{buffer: buffer}}), do: buffer
  defp buffer(other), do: other

  defp cause(:deallocated), do: "deallocated, by a call to deallocate or transfer it"
  defp cause(:donated), do: "donated to an earlier call, which consumed it"
end
