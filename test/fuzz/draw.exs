defmodule Rexla.Fuzz.Draw do
  @moduledoc false
  # Random types, shapes and tensors, all from the process's `:rand` state.

  alias Rexla.Fuzz.Numbers

  @extents [1, 1, 2, 2, 3, 3, 4, 5, 7, 31, 33, 257]
  @vectorized [[], [], [], [], [], [x: 2], [x: 2], [y: 3], [x: 2, y: 3], [y: 3, x: 1]]
  @largest 600

  @doc "Whether `Nx.BinaryBackend` is quick on a tensor of this size."
  @spec small?(Rexla.Value.tensor()) :: boolean()
  def small?(tensor), do: Nx.flat_size(tensor) <= @largest and Nx.rank(tensor) <= 5

  @spec one_in(pos_integer()) :: boolean()
  def one_in(count), do: :rand.uniform(count) == 1

  @spec flag() :: boolean()
  def flag, do: one_in(2)

  @spec subset(list()) :: list()
  def subset(list), do: Enum.filter(list, fn _ -> flag() end)

  @spec type() :: Nx.Type.t()
  def type, do: Enum.random(Numbers.types() ++ [f: 32, f: 32, f: 32, f: 64, s: 32])

  @doc "Mostly `type`, and otherwise any."
  @spec type(Nx.Type.t()) :: Nx.Type.t()
  def type(type), do: if(one_in(3), do: type(), else: type)

  @spec vectorized() :: keyword()
  def vectorized, do: Enum.random(@vectorized)

  @spec tensor() :: Rexla.Value.tensor()
  def tensor do
    shape = for _ <- 1..Enum.random([0, 1, 1, 2, 2, 2, 3, 3, 4])//1, do: Enum.random(@extents)
    axes = vectorized()

    if Enum.product(shape ++ Keyword.values(axes)) <= @largest,
      do: tensor(shape, type(), axes),
      else: tensor()
  end

  @doc "One tensor in four has special values among its ordinary ones."
  @spec tensor([pos_integer()], Nx.Type.t(), keyword()) :: Rexla.Value.tensor()
  def tensor(shape, type, axes \\ []) do
    special? = one_in(4)
    filled(shape, type, axes, fn _ -> element(type, special? and one_in(4)) end)
  end

  @doc "Integers from `range`, as far as their random type holds them."
  @spec indices([pos_integer()], Range.t(), keyword()) :: Rexla.Value.tensor()
  def indices(shape, range, axes \\ []) do
    type = Numbers.types() |> Enum.filter(&Nx.Type.integer?/1) |> Enum.random()
    {low, high} = Numbers.range(type)
    filled(shape, type, axes, fn _ -> range |> Enum.random() |> max(low) |> min(high) end)
  end

  @doc "Zeros and ones, which every type adds exactly."
  @spec bits([pos_integer()], Nx.Type.t()) :: Rexla.Value.tensor()
  def bits(shape, type), do: filled(shape, type, [], fn _ -> Enum.random(0..1) end)

  @doc "A matrix whose inverse, and whose triangles' inverses, have norms below 1."
  @spec dominant(pos_integer(), Nx.Type.t()) :: Rexla.Value.tensor()
  def dominant(size, type) do
    filled([size, size], type, [], fn position ->
      if rem(position, size + 1) == 0, do: 16 * size, else: element(type, false)
    end)
  end

  defp filled(shape, type, axes, element) do
    like = Nx.template(List.to_tuple(Keyword.values(axes) ++ shape), type)
    elements = for at <- 0..(Nx.size(like) - 1), do: Numbers.convert(element.(at), type)
    elements |> Numbers.tensor(type, like) |> Nx.vectorize(axes)
  end

  defp element({:c, _}, _special?), do: Complex.new(ordinary(), ordinary())
  defp element({:u, _}, false), do: Enum.random(0..9)
  defp element({:s, _}, false), do: Enum.random(-5..5)
  defp element(_float, false), do: ordinary()

  defp element(type, true) do
    {low, high} = Numbers.range(type)

    if Nx.Type.integer?(type),
      do: Enum.random([low, high, low + 1, high - 1, Enum.random(low..high)]),
      else: Enum.random([:nan, :infinity, :neg_infinity, -0.0, low, high, Numbers.ulp(0, type)])
  end

  defp ordinary, do: if(flag(), do: Enum.random(-8..8) / 2, else: 4 * :rand.uniform() - 2)
end
