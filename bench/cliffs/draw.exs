defmodule Bench.Cliffs.Draw do
  @moduledoc "Random shapes, types and axes, from the process's `:rand` state."

  @types [f32: 40, f64: 12, bf16: 8, f16: 6, s32: 10, s64: 6, u8: 6, c64: 4] ++
           [u32: 2, s8: 2, s16: 1, u16: 1, u64: 1, c128: 1]

  @ranks [{1, 3}, {2, 6}, {3, 5}, {4, 4}, {5, 1}, {6, 1}, {8, 1}]

  @doc "One of the keys, as often as its value says."
  @spec weighted([{key, pos_integer()}]) :: key when key: term()
  def weighted(weights),
    do: weights |> Enum.flat_map(fn {key, n} -> List.duplicate(key, n) end) |> Enum.random()

  @spec chance(float()) :: boolean()
  def chance(probability), do: :rand.uniform() < probability

  @doc "An integer from `low` to `high` whose logarithm is uniform."
  @spec magnitude(pos_integer(), pos_integer()) :: pos_integer()
  def magnitude(low, high), do: round(low * (high / low) ** :rand.uniform())

  @spec type() :: Nx.Type.t()
  def type, do: Nx.Type.normalize!(weighted(@types))

  @doc "A number of elements. One in ten is tiny, and the rest are within 256 times of `max`."
  @spec size(pos_integer()) :: pos_integer()
  def size(max), do: if(chance(0.1), do: magnitude(1, 64), else: magnitude(div(max, 256), max))

  @doc "A shape of about `size` elements. Half are skinny: they have one or two long axes."
  @spec shape(pos_integer(), pos_integer()) :: tuple()
  def shape(size, rank \\ weighted(@ranks)) do
    count = if chance(0.5), do: max(rank - Enum.random(1..2), min(rank - 1, 1)), else: 0
    short = for _ <- 1..count//1, do: Enum.random([1, 2, 2, 3, 3, 4, 5, 7])
    shares = for _ <- 1..(rank - count), do: 0.5 + :rand.uniform()
    rest = max(size / Enum.product(short), 1)
    long = for share <- shares, do: extent(rest ** (share / Enum.sum(shares)))
    List.to_tuple(Enum.shuffle(short ++ long))
  end

  @spec axis(Nx.Tensor.t()) :: non_neg_integer()
  def axis(x), do: Enum.random(Nx.axes(x))

  @doc "At least one axis, in order."
  @spec axes(Nx.Tensor.t()) :: [non_neg_integer()]
  def axes(x),
    do: x |> Nx.axes() |> Enum.take_random(magnitude(1, Nx.rank(x))) |> Enum.sort()

  @doc "The shape of `x`, or one that broadcasts to it."
  @spec operand_shape(Nx.Tensor.t()) :: tuple()
  def operand_shape(x) do
    case weighted(same: 2, broadcast: 3, scalar: 1) do
      :same -> x.shape
      :broadcast -> List.to_tuple(for n <- Tuple.to_list(x.shape), do: Enum.random([1, n]))
      :scalar -> {}
    end
  end

  # Powers of two have their own cliffs, in the caches' sets.
  defp extent(length),
    do: if(chance(0.25), do: 2 ** round(:math.log2(length)), else: round(length))
end
