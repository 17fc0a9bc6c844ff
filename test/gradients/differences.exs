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
  Checks the gradient of `fun` for each of `args` along a random direction. Returns `:ok`,
  `{:error, message}`, or `:not_smooth` if the differences themselves disagree.

  `:rewrite` is applied to the gradient's expressions.
  """
  def check(fun, args, opts \\ []) do
    results = Tree.leaves(Nx.Defn.debug_expr_apply(fun, args))
    weights = results |> Enum.map(&random(Nx.devectorize(&1).shape)) |> List.to_tuple()
    args = List.to_tuple(args)
    rewrite = Keyword.get(opts, :rewrite, & &1)

    objective = fn args, weights ->
      fun
      |> apply(Tuple.to_list(args))
      |> Tree.leaves()
      |> Enum.zip_with(Tuple.to_list(weights), &Nx.sum(Nx.multiply(Nx.devectorize(&1), &2)))
      |> Enum.reduce(&Nx.add/2)
    end

    gradient = fn args, weights ->
      Nx.Defn.grad(args, &objective.(&1, weights))
      |> Tuple.to_list()
      |> rewrite.()
      |> List.to_tuple()
    end

    value = Rexla.jit(objective, client: :host)

    gradient
    |> Rexla.jit_apply([args, weights], precision: :highest)
    |> Tuple.to_list()
    |> Enum.with_index(&compare(&1, &2, args, fn args -> Nx.to_number(value.(args, weights)) end))
    |> Enum.find(:ok, &(&1 != :ok))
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

      gradient.shape != arg.shape or not Enum.all?(slopes, &is_number/1) ->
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
