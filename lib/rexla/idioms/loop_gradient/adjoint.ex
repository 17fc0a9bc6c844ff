defmodule Rexla.Idioms.LoopGradient.Adjoint do
  @moduledoc false
  # The gradient of a loop, to any order.
  #
  # The loops of a `Sweep` are never differentiated. Its results carry a rule of their own instead,
  # which needs nothing but the gradient of another plain loop.

  alias Nx.Defn.Expr
  alias Rexla.Idioms
  alias Rexla.Idioms.GradientRules
  alias Rexla.Idioms.LoopGradient.{Effects, Loop, Pullback, Recognition, Slices, Sweep}
  alias Rexla.Tree

  @typep tensor :: Rexla.Value.tensor()

  @doc "The cotangents of a loop's `initial` state, given those of its final state."
  @spec reverse(Loop.t(), [tensor()], [tensor()], Sweep.limits()) :: [tensor()]
  def reverse(loop, initial, cotangents, limits) do
    initial = Enum.map(initial, &Tree.bare/1)
    cotangents = Enum.zip_with(cotangents, initial, &widen/2)

    if Enum.all?(cotangents, &Loop.zero?/1) do
      cotangents
    else
      case Recognition.forward(loop) do
        {:ok, forward} -> reverse_gradient(forward, initial, cotangents, limits)
        :error -> reverse_plain(loop, initial, cotangents, limits)
      end
    end
  end

  # Nx starts a gradient from an f32 constant, whatever the type of the state.
  defp widen(cotangent, state) do
    type = Enum.reduce([state.type, cotangent.type], {:f, 32}, &Nx.Type.merge/2)
    cotangent |> Tree.bare() |> Nx.as_type(type) |> Nx.broadcast(state.shape)
  end

  # The loop is itself Nx's gradient of `forward`, so what it should have computed is differentiated.
  # Only its cotangents are ever used.
  defp reverse_gradient(forward, initial, cotangents, limits) do
    inputs = Enum.map(initial, &Expr.metadata(&1, %{}))
    {state, seeds} = Loop.halves(inputs)

    # A seed of 0 stays a constant, so that its state is still known to be unused.
    seeds =
      Enum.zip_with(elem(Loop.halves(initial), 1), seeds, &if(Loop.zero?(&1), do: &1, else: &2))

    results = reverse(forward, state, seeds, limits)
    pullback(results, inputs, elem(Loop.halves(cotangents), 1), limits)
  end

  defp reverse_plain(loop, initial, cotangents, limits) do
    loop = Loop.update(loop, &Idioms.mend_gradients/1)
    hooks = Effects.hooks([loop.condition | loop.body])
    loop = Loop.update(loop, &Effects.without(&1, hooks))
    seeds = placeholders(cotangents)

    # State that the result does not depend on, such as the size of the last step, is left out. Its
    # cotangent is 0, which an infinite slope would turn into NaN.
    used = for {cotangent, at} <- Enum.with_index(cotangents), not Loop.zero?(cotangent), do: at
    body = Slices.through_inner_loops(loop)
    active = Pullback.active(%{loop | body: body}, used)
    pick = &for({node, at} <- Enum.with_index(&1), at in active, do: node)

    # A `custom_grad` closes over the body as it was, hooks included.
    step =
      pick.(body)
      |> pullback(loop.parameters, pick.(seeds), limits)
      |> cast(seeds)
      |> Effects.without(hooks)

    loop
    |> Sweep.reverse(seeds, step, initial, cotangents, limits)
    |> with_rule(initial ++ cotangents, fn directions ->
      second_order(loop, {seeds, step}, initial, cotangents, directions, limits)
    end)
  end

  # With J the Jacobian of the whole loop, a sweep gives Jᵀg, and <v, Jᵀg> is <Jv, g>. A loop that
  # carries a tangent forward from v gives Jv. That is the cotangent of g, and its own gradient for
  # the seed g is the cotangent of the state. One iteration's Jv is the transpose of its pullback.
  defp second_order(loop, {seeds, step}, initial, cotangents, directions, limits) do
    tangents = placeholders(seeds)
    next = step |> Idioms.mend_gradients() |> pullback(seeds, tangents, limits) |> cast(tangents)
    parameters = loop.parameters ++ tangents ++ seeds
    loop = %{loop | parameters: parameters, body: loop.body ++ next ++ seeds}

    zeros = Enum.map(seeds, &Loop.zeros(&1.shape, &1.type))
    initial = initial ++ cast(directions, seeds) ++ zeros
    final = with_rule(Loop.run(loop, initial), initial, &reverse(loop, initial, &1, limits))
    state = reverse(loop, initial, zeros ++ cotangents ++ zeros, limits)
    Enum.take(state, length(seeds)) ++ Enum.slice(final, length(seeds), length(seeds))
  end

  defp pullback(outputs, inputs, cotangents, limits) do
    results = Pullback.of(outputs, inputs, cotangents, &reverse(&1, &2, &3, limits))
    GradientRules.rewrite(results, outputs)
  end

  defp with_rule(results, inputs, rule) do
    results
    |> List.to_tuple()
    |> Nx.Defn.Kernel.custom_grad(inputs, &rule.(Tuple.to_list(&1)))
    |> Tuple.to_list()
  end

  defp placeholders(tensors), do: Enum.map(tensors, &Loop.placeholder(&1, &1.type))

  defp cast(tensors, likes) do
    Enum.zip_with(tensors, likes, fn tensor, like ->
      tensor |> Tree.bare() |> Nx.as_type(like.type) |> Nx.broadcast(like.shape)
    end)
  end
end
