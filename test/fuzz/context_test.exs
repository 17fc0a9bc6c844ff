Code.require_file("subjects.exs", __DIR__)

defmodule Rexla.Fuzz.ContextTest do
  # A value is the same alone, beside unrelated work, in a loop and a branch, under `grad`, with no
  # compiler, and scaled. So is its gradient, alone and scaled. This finds what switches algorithms.
  #
  # REXLA_FUZZ_CONTEXTS is the number of cases, and REXLA_FUZZ_SEED the seed of the first. The others
  # have the seeds that follow, and take the subjects in turn.
  use ExUnit.Case, async: true

  import Nx.Defn
  alias Nx.Defn.{Compiler, Composite}
  alias Rexla.Fuzz.Subjects
  alias Rexla.Tree

  @moduletag :fuzz

  @scales [1.0e-6, 1.0e6]

  @tag timeout: :infinity
  test "a value does not depend on its context" do
    first = setting("REXLA_FUZZ_SEED", 1)
    simulated? = System.get_env("REXLA_SIM_PROFILE") != nil
    names = Subjects.names()
    count = setting("REXLA_FUZZ_CONTEXTS", if(simulated?, do: 20, else: length(names)))

    failures =
      for seed <- first..(first + count - 1)//1,
          :rand.seed(:exsss, seed),
          subject = Subjects.new(Enum.at(names, rem(seed - 1, length(names))), not simulated?),
          context <- disagreements(subject) do
        operand = Rexla.Value.describe(subject.operand)
        "REXLA_FUZZ_SEED=#{seed} REXLA_FUZZ_CONTEXTS=1: #{subject.name} of #{operand} #{context}"
      end

    assert failures == [], Enum.join(failures, "\n")
  end

  test "a fixed threshold is found, and so is a switch on the compiler" do
    subject = %Subjects{name: :faulty, fun: nil, operand: Nx.f32([1, 2]), degrees: [1]}
    flush = &Nx.select(Nx.less(Nx.abs(&1), 1.0e-4), 0, &1)
    assert "scaled by 1.0e-6" in disagreements(%{subject | fun: flush})

    switch = &if(Compiler.current() == Nx.Defn.Evaluator, do: Nx.negate(&1), else: &1)
    assert "with no compiler" in disagreements(%{subject | fun: switch})
  end

  # The contexts that give another value.
  defp disagreements(%Subjects{fun: fun, operand: x} = subject) do
    alone = compiled(fun, [x])
    values = for {context, found} <- values(subject), do: {context, found, alone}

    # Under the evaluator the signs are those of Nx's default bodies.
    sizes = &if(subject.free_signs?, do: Enum.map(&1, fn x -> Nx.abs(x) end), else: &1)

    stepwise =
      for {context, found} <- stepwise(subject), do: {context, sizes.(found), sizes.(alone)}

    for {context, found, expected} <- values ++ stepwise ++ gradients(subject),
        not same?(Enum.take(found, length(expected)), expected, x),
        do: context
  end

  defp values(%Subjects{fun: fun, operand: x} = subject) do
    beside = compiled(&{fun.(&1), unrelated(&1, &2)}, [x, Nx.eye(2, type: :f32)])

    under_grad =
      if differentiable?(subject),
        do: [{"under grad", compiled(with_gradient(fun), [x])}],
        else: []

    [{"beside other work", beside}, {"in a loop and a branch", compiled(&enclosed(&1, fun), [x])}] ++
      under_grad ++ scaled(subject, &compiled/2, "")
  end

  defp stepwise(%Subjects{fun: fun, operand: x} = subject) do
    [{"op by op", Tree.leaves(fun.(x))}, {"with no compiler", evaluated(fun, [x])}] ++
      scaled(subject, &evaluated/2, ", with no compiler")
  end

  defp scaled(%Subjects{fun: fun, operand: x, degrees: degrees}, run, how) do
    for scale <- @scales, degrees do
      results = run.(fun, [times(x, scale)])
      {"scaled by #{scale}#{how}", Enum.zip_with(results, degrees, &times(&1, scale ** -&2))}
    end
  end

  # Each result is weighted so that the objective does not change with the scale. The gradient at a
  # matrix that lacks full rank depends on its rounding errors.
  defp gradients(%Subjects{fun: fun, operand: x, degrees: degrees} = subject) do
    gradient = fn x, weights -> grad(x, &objective(fun.(&1), Tuple.to_list(weights))) end

    at = fn scale ->
      weights = for degree <- degrees, do: Nx.tensor(scale ** -degree, type: x.type)
      Enum.map(compiled(gradient, [times(x, scale), List.to_tuple(weights)]), &times(&1, scale))
    end

    for scale <- @scales,
        degrees != nil and full_rank?(x) and differentiable?(subject),
        do: {"in its gradient, scaled by #{scale}", at.(scale), at.(1.0)}
  end

  defp full_rank?(%{shape: {m, n}, vectorized_axes: []} = x),
    do: Nx.to_number(Nx.LinAlg.matrix_rank(x)) == min(m, n)

  defp full_rank?(_x), do: true

  defp objective(results, weights) do
    Tree.leaves(results)
    |> Enum.zip_with(
      weights,
      &Nx.sum(Nx.multiply(Nx.multiply(&1, &2), Nx.cos(Nx.iota(&1.shape))))
    )
    |> Enum.reduce(&Nx.add/2)
  end

  defp with_gradient(fun) do
    total = &objective(&1, Enum.map(Tree.leaves(&1), fn _ -> 1 end))
    &Nx.Defn.value_and_grad(&1, fun, total)
  end

  # Nx itself refuses some gradients, before any compiler sees them.
  defp differentiable?(%Subjects{fun: fun, operand: x}) do
    is_tuple(Nx.Defn.debug_expr_apply(with_gradient(fun), [x]))
  rescue
    _ -> false
  end

  defn unrelated(x, y) do
    slope = grad(y, fn y -> then(Nx.LinAlg.qr(y), fn {q, r} -> Nx.sum(Nx.sin(q) * r) end) end)
    {slope, Nx.sum(Nx.tanh(x)), x * 2}
  end

  # The second iteration gives the value.
  defn enclosed(x, fun) do
    {results, _, _} =
      while {_results = zeros(fun.(x)), x, step = 0}, step < 2 do
        {if(step == 1, do: fun.(x), else: zeros(fun.(x))), x, step + 1}
      end

    results
  end

  deftransformp(zeros(results), do: Composite.traverse(results, &Nx.subtract(&1, &1)))

  defp compiled(fun, args), do: Tree.leaves(Rexla.jit_apply(fun, args, precision: :highest))
  defp evaluated(fun, args), do: Tree.leaves(jit_apply(fun, args, compiler: Nx.Defn.Evaluator))
  defp times(x, 1.0), do: x
  defp times(x, number), do: Nx.multiply(x, Nx.tensor(number, type: Nx.Type.to_floating(x.type)))

  # Operands are near 1 in size, so that is the least size against which an error is measured. The
  # bound grows with the matrix, as the gaps between its singular values shrink.
  defp same?(found, expected, operand) do
    unit = if operand.type == {:f, 64}, do: 2 ** -53, else: 2 ** -24
    bound = 256 * unit * Enum.max(Tuple.to_list(operand.shape))

    Enum.all?(Enum.zip(found, expected), fn {found, expected} ->
      [ours, theirs] = Enum.map([found, expected], &Nx.to_flat_list/1)

      errors = Enum.zip_with(ours, theirs, &Complex.abs(Complex.subtract(&1, &2)))

      found.shape == expected.shape and Enum.all?(errors, &is_number/1) and
        Enum.max(errors) <= bound * Enum.max([1 | Enum.map(theirs, &Complex.abs/1)])
    end)
  end

  defp setting(name, default), do: String.to_integer(System.get_env(name, "#{default}"))
end
