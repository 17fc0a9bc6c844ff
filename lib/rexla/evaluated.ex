defmodule Rexla.Evaluated do
  @moduledoc false
  # Runs the ops that `Nx.Defn.Evaluator` asks for, and chooses those to defer.
  #
  # An op is deferred only as the operand of another, so a `defn` has done its work when it returns.
  # The result must be large, so that fusion repays its bookkeeping, and must not keep much more
  # memory alive than it would take itself.

  import Rexla.Remote, only: [is_remote: 1]
  alias Nx.Defn.Expr
  alias Nx.Tensor, as: T
  alias Rexla.{Backend, Buffer, Client, Compat, Deferred, Eager, Placement, Value}
  alias Rexla.Evaluated.{Caller, Garbage, Hint}
  require Caller

  # Derived: an op on this many takes about 10 µs, which is what deferring one costs.
  @min_elements 16 * 1024

  # A deferred op may hold this many times its own bytes, and some scalars or biases. Derived: the
  # mask of a comparison is a quarter of its `f32` operand.
  @max_held_ratio 4
  @spare_bytes 16 * 1024

  # A concatenation of more parts than this gains little from fusion. Guessed.
  @max_operands 16

  @cheap Rexla.Lowering.Elementwise.ops() ++ ~w(broadcast transpose reshape squeeze iota eye)a

  @doc "As `Rexla.Eager.run/4`, where `out` is the evaluator's node."
  @spec run(atom(), Value.tensor(), [term()], Client.t() | nil) :: Value.tensor()
  def run(op, out, args, client) do
    Hint.count()

    if Tuple.product(out.shape) >= @min_elements or deferred?(args),
      do: fuse(op, out, with_constants(op, out, args), client),
      else: Eager.run(op, out, args, client)
  end

  defp fuse(op, out, args, given) do
    tensors = for %T{} = tensor <- List.flatten(args), do: tensor
    {spec, client} = {Value.spec(out), given || Placement.client_of(tensors)}
    fusible? = length(tensors) <= @max_operands and Enum.all?(tensors, &at_hand?(&1, client))
    terms = fusible? && terms(op, spec, args, stage(tensors))

    buffer =
      (terms && Caller.purpose() == :operand && defer(Deferred.op(op, spec, args, client), terms)) ||
        run_now(op, spec, args, client, fusible?)

    if buffer, do: Backend.wrap(Compat.kept(out), buffer), else: Eager.run(op, out, args, given)
  end

  defp defer(op, terms) do
    Garbage.deferring()
    Deferred.defer(op, terms.max_bytes, terms.note)
  end

  # Gives no buffer if it leaves the op to `Rexla.Eager`, which also reports a deallocated operand.
  defp run_now(op, spec, args, client, fusible?) do
    Garbage.collect(Buffer.bytes(spec), client)
    if fusible? and deferred?(args), do: op |> Deferred.op(spec, args, client) |> Deferred.run()
  end

  # On what terms an op may be deferred. A product that is larger than its operands may be the scores
  # of an attention, which need never be stored. So it waits, and so do the small steps of a softmax
  # of it. A note says how far that has come: `:scores`, a value for each `:row`, or the `:softmax`.
  defp terms(op, spec, _args, stage) when op in @cheap do
    cond do
      stage == :row -> %{max_bytes: nil, note: :row}
      large?(spec) -> %{max_bytes: max_held(spec), note: stage}
      true -> nil
    end
  end

  defp terms(op, _spec, [tensor, opts], stage)
       when {op, stage} in [reduce_max: :scores, sum: :softmax] do
    if opts[:keep_axes] && opts[:axes] == [tuple_size(tensor.shape) - 1],
      do: %{max_bytes: nil, note: :row}
  end

  defp terms(:dot, {_, shape} = spec, [a, _, _, b, _, _], stage) when stage in [nil, :scores] do
    if large?(spec) and Tuple.product(shape) >= Nx.flat_size(a) + Nx.flat_size(b),
      do: %{max_bytes: max_held(spec), note: :scores}
  end

  defp terms(_op, _spec, _args, _stage), do: nil

  defp stage(tensors) do
    notes = for %T{data: %{buffer: %{deferred: {_, note}}}} <- tensors, note, uniq: true, do: note

    case notes do
      [] -> nil
      [note] -> note
      _ -> :softmax
    end
  end

  defp large?({_, shape}), do: Tuple.product(shape) >= @min_elements
  defp max_held(spec), do: @max_held_ratio * Buffer.bytes(spec) + @spare_bytes

  defp deferred?([%T{data: %{buffer: %{deferred: {_, _}}}} | _]), do: true
  defp deferred?([[%T{} | _] = parts | args]), do: deferred?(parts) or deferred?(args)
  defp deferred?([_ | args]), do: deferred?(args)
  defp deferred?([]), do: false

  defp at_hand?(%T{data: %{buffer: %Buffer{} = buffer}} = tensor, client),
    do: not is_remote(buffer) and Placement.on?(tensor, client)

  defp at_hand?(_other_backend, _client), do: true

  # The evaluator's constants are parameters of the graph, so that a new value compiles nothing. But
  # the compiler must see a square or a cube to multiply, and a reciprocal to recognise a softmax.
  defp with_constants(:pow, %T{type: {kind, _}} = out, [base, exponent]) when kind in [:f, :bf],
    do: [base, constant(exponent, Enum.at(out.data.args, 1), [2, 3])]

  defp with_constants(:divide, %T{type: {kind, _}} = out, [a, b]) when kind in [:f, :bf],
    do: [constant(a, hd(out.data.args), [1]), b]

  defp with_constants(_op, _out, args), do: args

  defp constant(
         %T{data: %Backend{}} = tensor,
         %T{data: %Expr{op: :constant, args: [number]}},
         wanted
       ) do
    if Enum.any?(wanted, &(&1 == number)), do: put_in(tensor.data.literal, number), else: tensor
  end

  defp constant(tensor, _node, _wanted), do: tensor
end
