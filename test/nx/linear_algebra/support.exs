defmodule Rexla.Matrices do
  @moduledoc false
  # Seeded matrices, and comparisons that hold at any scale.

  import ExUnit.Assertions
  alias Nx.Defn.Composite

  @doc "Normal draws on the default backend."
  def random(shape, type, seed \\ 0) do
    draw = fn _, state -> :rand.normal_s(state) end
    {numbers, _} = Enum.map_reduce(1..Tuple.product(shape), :rand.seed_s(:exsss, seed), draw)
    numbers |> Nx.tensor(type: type) |> Nx.reshape(shape)
  end

  def product(a, b) do
    batch = Enum.drop(Nx.axes(a), -2)
    Nx.dot(a, [-1], batch, b, [-2], batch)
  end

  def symmetric(a), do: Nx.add(a, Nx.LinAlg.adjoint(a))
  def definite(a), do: Nx.add(product(a, Nx.LinAlg.adjoint(a)), identity(a))
  def identity(a), do: Nx.eye(a.shape, type: a.type)
  def times(a, number), do: Nx.multiply(a, Nx.tensor(number, type: Nx.Type.to_real(a.type)))

  @doc "A scalar that depends on each element of each result in its own way, and on its sign."
  def loss(results) do
    [results]
    |> Composite.flatten_list()
    |> Enum.map(&Nx.sum(Nx.sin(Nx.add(&1, Nx.iota(&1.shape)))))
    |> Enum.reduce(&Nx.add/2)
  end

  def compiled(fun, args), do: Rexla.jit_apply(fun, args, precision: :highest)
  def evaluated(fun, args), do: Nx.Defn.jit_apply(fun, args, compiler: Nx.Defn.Evaluator)

  @doc "Whether each result is within `bound` times the largest element expected of it."
  def within?(found, expected, bound) do
    [found, expected] = Enum.map([found, expected], &Composite.flatten_list([&1]))

    length(found) == length(expected) and
      Enum.all?(Enum.zip(found, expected), fn {found, expected} ->
        [ours, theirs] = Enum.map([found, expected], &Nx.to_flat_list/1)
        errors = Enum.zip_with(ours, theirs, &Complex.abs(Complex.subtract(&1, &2)))
        largest = theirs |> Enum.map(&Complex.abs/1) |> Enum.max()

        found.shape == expected.shape and
          Enum.all?(errors, &(is_number(&1) and &1 <= bound * largest))
      end)
  end

  def assert_within(found, expected, bound, context \\ "") do
    assert within?(found, expected, bound),
           "#{context}\n#{inspect(found)}\nis not within a relative #{bound} of\n#{inspect(expected)}"
  end

  @doc "Compares the compiled gradient at an `f64` tensor with a central difference."
  def assert_gradient(fun, a, context \\ "") do
    total = &Nx.sum(Nx.devectorize(&1))
    direction = %{a | data: random(Nx.devectorize(a).shape, :f64, 99).data}
    at = &total.(compiled(fun, [Nx.add(a, times(direction, &1))]))
    slope = total.(Nx.multiply(compiled(&Nx.Defn.grad(&1, fun), [a]), direction))
    assert_within(slope, times(Nx.subtract(at.(1.0e-6), at.(-1.0e-6)), 0.5e6), 1.0e-5, context)
  end

  @doc "How many statements of this op the function has. Nx's default bodies are `while` loops."
  def count(op, fun, args) do
    {graphs, _client} = Rexla.Jit.trace(fun, args, [])
    Enum.count(for {statements, _} <- graphs, {^op, _, _, _} <- statements, do: op)
  end

  @doc "Nx 0.12 raises for most gradients of batches, and for all of vectorized matrices."
  def batched_gradients?, do: Version.match?("#{Application.spec(:nx, :vsn)}", ">= 0.13.0-dev")
end
