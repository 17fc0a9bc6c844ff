defmodule Rexla.Gradients.Differences do
  @moduledoc false
  # Compares a compiled gradient with central differences of the compiled function, in f64.
  #
  # The function's results are summed with random weights, so that every cotangent differs. The
  # gradient runs on the default client, and the differences on the CPU.

  alias Rexla.Tree

  @step 1.0e-5

  # Nx types some gradients as f32 whatever their inputs are, which alone costs 6e-8.
  @tolerance 1.0e-6

  @doc "Uniform numbers from the process's `:rand` state."
  def random(shape, low \\ -1.0, high \\ 1.0) do
    numbers = for _ <- 1..Tuple.product(shape), do: low + (high - low) * :rand.uniform()
    numbers |> Nx.tensor(type: :f64, backend: Nx.BinaryBackend) |> Nx.reshape(shape)
  end

  @doc """
  Checks the gradient of `fun`, which takes the list `args`, along a random direction for each.
  Returns `:ok` or `{:error, message}`; or else `:not_smooth` if the differences themselves disagree,
  and `{:refused, message}` if Nx raises before there is anything to compile.

  `:rewrite` is applied to the gradient's expressions. With `:vectorize`, a list of names, the
  arguments are vectorized before the gradient is taken.
  """
  def check(fun, args, opts \\ []) do
    args = List.to_tuple(args)
    vectorize = &each(&1, fn tensor -> Nx.vectorize(tensor, opts[:vectorize] || []) end)
    results = &(&1 |> Tuple.to_list() |> fun.() |> Tree.leaves() |> List.to_tuple())
    objective = &weighted_sum(results.(&1), vectorize.(&2))
    gradient = fn args, weights -> Nx.Defn.grad(vectorize.(args), &objective.(&1, weights)) end

    with {:ok, traced} <- trace(&results.(vectorize.(&1)), [args]),
         weights = each(traced, &random(Nx.devectorize(&1).shape)),
         {:ok, _} <- trace(gradient, [args, weights]) do
      total = Rexla.jit(&Nx.sum(Nx.devectorize(objective.(vectorize.(&1), &2))), client: :host)
      rewrite = Keyword.get(opts, :rewrite, & &1)

      (&(gradient.(&1, &2) |> Tuple.to_list() |> rewrite.() |> List.to_tuple()))
      |> Rexla.jit_apply([args, weights], precision: :highest)
      |> Tuple.to_list()
      |> Enum.with_index(fn gradient, position ->
        # Nx 0.12 does not vectorize a gradient that is zero.
        gradient = Nx.broadcast(Nx.devectorize(gradient), elem(args, position).shape)
        compare(gradient, position, args, &Nx.to_number(total.(&1, weights)))
      end)
      |> Enum.find(:ok, &(&1 != :ok))
    end
  end

  defp each(tuple, fun), do: tuple |> Tuple.to_list() |> Enum.map(fun) |> List.to_tuple()

  defp weighted_sum(results, weights) do
    Tuple.to_list(results)
    |> Enum.zip_with(Tuple.to_list(weights), fn result, weight ->
      result = if weight.vectorized_axes == [], do: Nx.devectorize(result), else: result
      Nx.sum(Nx.multiply(result, weight))
    end)
    |> Enum.reduce(&Nx.add/2)
  end

  defp trace(fun, args) do
    {:ok, Nx.Defn.debug_expr_apply(fun, args)}
  rescue
    error -> {:refused, Exception.message(error)}
  end

  defp compare(gradient, position, args, value) do
    arg = elem(args, position)
    direction = random(arg.shape)

    at = fn step ->
      moved = Nx.add(arg, Nx.multiply(direction, Rexla.Case.plain(step, :f64)))
      value.(put_elem(args, position, moved))
    end

    [far_left, left, right, far_right] = values = Enum.map([-2, -1, 1, 2], &at.(&1 * @step))
    slopes = Nx.to_flat_list(Nx.real(gradient))

    cond do
      not Enum.all?(values, &is_number/1) ->
        :not_smooth

      not Enum.all?(slopes, &is_number/1) ->
        {:error, "the gradient of argument #{position} is #{inspect(gradient)}"}

      true ->
        terms = Enum.zip_with(slopes, Nx.to_flat_list(direction), &*/2)
        {near, far} = {(right - left) / (2 * @step), (far_right - far_left) / (4 * @step)}

        # The second term allows for the rounding of the values, which the step magnifies.
        bound = @tolerance * (abs(near) + Enum.sum_by(terms, &abs/1)) + 1.0e-9 * (1 + abs(left))
        judge(Enum.sum(terms), near, far, bound, position)
    end
  end

  defp judge(_found, near, far, bound, _position) when abs(near - far) > bound, do: :not_smooth
  defp judge(found, near, _far, bound, _position) when abs(found - near) <= bound, do: :ok

  defp judge(found, near, _far, _bound, position),
    do:
      {:error, "along argument #{position} the gradient gives #{found}, and differences #{near}"}
end
