defmodule Rexla.Deferred do
  @moduledoc false
  # Buffers whose op has not run, so that it can be fused into the ops that use it.
  #
  # The op and its operands are behind the buffer's reference, in native code. So all copies of the
  # term, in any process, see one value, which is stored at most once. `Rexla.Evaluated` decides what
  # is deferred, and `Rexla.Deferred.Fusion` what a run stores.

  alias Nx.Tensor, as: T
  alias Rexla.{Buffer, Cache, Client, Compilation, Eager, Executable, Native, Placement, Run}
  alias Rexla.Deferred.Fusion
  alias Rexla.Value

  @typedoc "An op as `Rexla.Deferred.Fusion` reads it, its operands' references, and its result."
  @type op :: %{code: binary(), refs: [reference()], spec: Value.spec(), client: Client.t()}

  @doc "Takes the arguments of `Rexla.Eager.run/4`. No tensor may be on another device or node."
  @spec op(atom(), Value.spec(), [term()], Client.t()) :: op()
  def op(name, spec, args, client) do
    {args, refs} = describe(args, [], client)
    code = :erlang.term_to_binary({name, args, spec, Eager.options(name)})
    %{code: code, refs: Enum.reverse(refs), spec: spec, client: client}
  end

  @doc """
  A buffer that carries `note`. It is `nil` if the op would keep more than `max_bytes` alive or
  cannot wait, as when an operand is deallocated.
  """
  @spec defer(op(), non_neg_integer() | nil, term()) :: Buffer.t() | nil
  def defer(%{spec: {type, shape}} = op, max_bytes, note) do
    case Native.defer(op.code, op.refs, max_bytes) do
      {:ok, ref} when ref != nil ->
        %Buffer{
          type: type,
          shape: shape,
          device_id: op.client.device_id,
          client: op.client,
          ref: ref,
          deferred: {__MODULE__, note}
        }

      _ ->
        nil
    end
  end

  @doc "Runs the op together with those that its operands wait for. `nil` if one is deallocated."
  @spec run(op()) :: Buffer.t() | nil
  def run(op) do
    case Native.deferred_gather(op.refs) do
      {:ok, {batch, steps, links, leaves}} ->
        compute(batch, steps ++ [{op.code, 0, links}], leaves, op.client, false)

      {:error, {:invalid, _}} ->
        nil

      {:error, reason} ->
        raise Native.exception(reason)
    end
  end

  @doc "The ordinary buffer that a deferred one stands for. The first call computes it."
  @spec store(Buffer.t()) :: Buffer.t()
  def store(buffer) do
    with nil <- peek(buffer) do
      # There are no steps if another process has just stored it.
      case Native.ok!(Native.deferred_gather([buffer.ref])) do
        {_batch, [], _links, leaves} -> release(leaves)
        {batch, steps, _links, leaves} -> compute(batch, steps, leaves, buffer.client, true)
      end

      store(buffer)
    end
  end

  @doc "As `store/1`, or `nil` if that would have to compute it."
  @spec peek(Buffer.t()) :: Buffer.t() | nil
  def peek(buffer) do
    ref = Native.ok!(Native.deferred_settle(buffer.ref, nil))
    ref && %{buffer | ref: ref, deferred: nil}
  end

  @doc "As `store/1`, for a buffer that is about to be deallocated. It computes nothing."
  @spec abandon(Buffer.t()) :: Buffer.t()
  def abandon(buffer) do
    substitute = Buffer.place(<<0>>, {{:u, 8}, {}}, Client.fetch!(:host))
    ref = Native.ok!(Native.deferred_settle(buffer.ref, substitute.ref))
    %{buffer | ref: ref, deferred: nil}
  end

  # Returns the last step's result, which is a node of the batch if `last_deferred?`.
  defp compute(batch, steps, leaves, client, last_deferred?) do
    {executable, kept} = executable(steps, client)
    [result | others] = Run.run(%{executable | client: client}, leaves, nil)
    refs = Enum.map(others, & &1.ref)
    stored = Enum.zip(kept, refs)
    stored = if last_deferred?, do: [{length(steps) - 1, result.ref} | stored], else: stored
    Native.ok!(Native.deferred_finish(batch, stored))
    release(if last_deferred?, do: [result.ref | refs], else: refs)
    result
  after
    release(leaves)
  end

  # These shares would otherwise hold their memory until the next garbage collection.
  defp release(refs), do: Enum.each(refs, &Native.ok!(Native.buffer_deallocate(&1)))

  defp executable(steps, client) do
    Cache.fetch(:rexla_eager, {client.name, client.device_id, steps}, fn ->
      fusion = Fusion.new(steps)
      compile = &Executable.compile([&1], client: client)
      {executable, _} = Compilation.measure(fusion.name, fn -> Fusion.graph(fusion) end, compile)
      {executable, fusion.kept}
    end)
  end

  defp describe(%T{} = tensor, refs, client) do
    spec = Value.spec(tensor)

    case {Eager.literal(tensor), tensor.data} do
      {nil, %{buffer: %Buffer{ref: ref}}} ->
        {{:operand, spec}, [ref | refs]}

      {nil, _other_backend} ->
        {{:operand, spec}, [Buffer.place(Placement.source(tensor), spec, client).ref | refs]}

      {number, _} ->
        {{:literal, number, spec}, refs}
    end
  end

  defp describe(list, refs, client) when is_list(list),
    do: Enum.map_reduce(list, refs, &describe(&1, &2, client))

  defp describe(other, refs, _client), do: {other, refs}
end
