defmodule Rexla.Gradients.Programs do
  @moduledoc false
  # Random differentiable programs: one of `Ops`, alone or in a larger form. A program is its
  # arguments, a function of their list, and a description.

  import Nx.Defn
  import Rexla.Gradients.Differences, only: [random: 3]
  alias Rexla.Gradients.{Differences, Ops}

  def forms, do: [:composed, :vectorized, :per_example, :counted, :conditional, :branching]

  def check(form, op) do
    {args, fun, text} = Nx.with_default_backend(Nx.BinaryBackend, fn -> new(form, op) end)
    {Differences.check(fun, args, vectorize: if(form == :per_example, do: [:example])), text}
  end

  defp new(:alone, op) do
    {args, fun, opts} = Ops.draw(op)
    shapes = Enum.map(args, & &1.shape)
    {args, fun, "#{op} of #{inspect(shapes)} with #{inspect(opts, charlists: :as_lists)}"}
  end

  defp new(:composed, op) do
    {first_args, first, first_text} = new(:alone, op)
    {args, second, text} = new(Enum.random([:alone, :alone, :composed]), Enum.random(Ops.all()))

    fun = fn all ->
      {first_args, [x | rest]} = Enum.split(all, length(first_args))
      result = first.(first_args)
      {second.([nudge(x, result) | rest]), result}
    end

    {first_args ++ args, fun, "#{first_text}, then #{text}"}
  end

  # No matrix is as long as these axes. If one were, Nx would not notice its own misplaced axes.
  defp new(:vectorized, op) do
    {args, fun, text} = new(:alone, op)
    axes = for _ <- args, do: Enum.random([[a: 5], [a: 5], [b: 6], []])

    args = Enum.zip_with(args, axes, &varied(&1, Keyword.values(&2)))
    vectorized = fn args -> fun.(Enum.zip_with(args, axes, &Nx.vectorize/2)) end
    {args, vectorized, "#{text}, vectorized as #{inspect(axes)}"}
  end

  defp new(:per_example, op) do
    {args, fun, text} = new(Enum.random([:alone, :alone, :counted]), op)
    {Enum.map(args, &varied(&1, [5])), fun, "#{text}, for each of 5 examples"}
  end

  defp new(form, op) do
    {args, fun, text} = new(:alone, op)

    step = fn x, args ->
      [start | rest] = Tuple.to_list(args)
      nudge(start, fun.([x | rest]))
    end

    loop = &apply(__MODULE__, form, [hd(&1), List.to_tuple(&1), [step: step]])
    {args, loop, "#{text}, in a #{form} loop"}
  end

  defn counted(x, args, opts) do
    elem(while({x, args}, _ <- 1..3, do: {opts[:step].(x, args), args}), 0)
  end

  defn conditional(x, args, opts) do
    {x, _, _} =
      while {x, args, t = 0.0}, t < 2.5 do
        {opts[:step].(x, args), args, t + 1}
      end

    x
  end

  defn branching(x, args, opts) do
    {x, _} =
      while {x, args}, i <- 1..3 do
        y = if i == 2, do: x + Nx.sin(x) / 100, else: opts[:step].(x, args)
        {(x + y) / 2, args}
      end

    x
  end

  defp varied(arg, extents),
    do: Nx.add(arg, random(List.to_tuple(extents ++ Tuple.to_list(arg.shape)), -0.05, 0.05))

  # Moves each element of `x` by at most 0.05, by an amount that depends on all of `results`.
  defp nudge(x, results) do
    flat = results |> Rexla.Tree.leaves() |> Enum.map(&Nx.flatten/1) |> Nx.concatenate()
    weights = Nx.sin(Nx.iota({Nx.size(x), Nx.size(flat)}, type: :f64))
    Nx.add(x, weights |> Nx.dot(flat) |> Nx.sin() |> Nx.divide(20) |> Nx.reshape(x.shape))
  end
end
