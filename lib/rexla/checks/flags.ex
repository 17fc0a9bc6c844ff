defmodule Rexla.Checks.Flags do
  @moduledoc false
  # Statements on tensors of truth values. Those of two operands broadcast them to `shape`.

  alias Rexla.{Lowering, Value}

  @u8 {:u, 8}

  @spec test(atom(), [Value.t()], tuple()) :: Value.t()
  def test(op, args, shape), do: Lowering.lower(op, args, {@u8, shape}, [])

  @doc "`nil` stands for no flags."
  @spec either([Value.t() | nil], tuple()) :: Value.t() | nil
  def either(all, shape) do
    for flags <- all, flags, reduce: nil do
      nil -> flags
      sum -> test(:logical_or, [sum, flags], shape)
    end
  end

  @doc "The flags where `kept` has one too. With `nil` all are kept."
  @spec only(Value.t(), Value.t() | nil) :: Value.t()
  def only(flags, nil), do: flags
  def only(flags, kept), do: test(:logical_and, [flags, kept], flags.shape)

  @spec except(Value.t(), Value.t() | nil) :: Value.t()
  def except(flags, nil), do: flags
  def except(flags, excused), do: only(flags, negation(excused))

  @spec negation(Value.t()) :: Value.t()
  def negation(flags), do: test(:equal, [flags, Value.constant(0, {@u8, {}})], flags.shape)

  @doc "Whether any is set along `axes`, or along all for `nil`, as a tensor of `shape`."
  @spec any(Value.t(), [non_neg_integer()] | nil, tuple()) :: Value.t()
  def any(flags, [], shape), do: Value.reshape(flags, shape)
  def any(flags, axes, shape), do: Lowering.Contraction.reduce(:any, [flags], axes, {@u8, shape})

  @spec broadcast(Value.t(), tuple()) :: Value.t()
  def broadcast(%{shape: shape} = flags, shape), do: flags
  def broadcast(flags, shape), do: Value.new(:broadcast, [flags], {@u8, shape})

  @doc "Undoes a broadcast from `shape`: a flag is set if any of its copies is."
  @spec unbroadcast(Value.t(), tuple()) :: Value.t()
  def unbroadcast(flags, shape) do
    added = tuple_size(flags.shape) - tuple_size(shape)
    repeated? = &(&1 < added or elem(shape, &1 - added) != elem(flags.shape, &1))
    any(flags, Enum.filter(Nx.axes(flags.shape), repeated?), shape)
  end

  @doc "The row-major position of the first, or their number if none is set."
  @spec first(Value.t()) :: Value.t()
  def first(%{shape: shape} = flags) do
    count = Tuple.product(shape)
    type = if Value.holds?({:s, 32}, count), do: {:s, 32}, else: {:s, 64}
    all = {type, {count}}
    sides = [Value.new(:iota, [], all), Value.constant(count, {type, {}})]
    positions = Value.new(:select, [Value.reshape(flags, {count}) | sides], all)
    Value.new(:reduce_min, [positions], {type, {}})
  end
end
