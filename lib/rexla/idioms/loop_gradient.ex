defmodule Rexla.Idioms.LoopGradient do
  @moduledoc false
  # Replaces the gradient of a `while` as Nx 0.12 and 0.13 write it.
  #
  # That is a second loop, which carries the state and a cotangent for each part of it, and applies
  # the body's pullback from the first iteration to the last. The chain rule needs the opposite
  # order. Only the first half of such a loop is kept, which is the user's own, and it is
  # differentiated anew.

  alias Nx.Defn.Expr
  alias Nx.Tensor, as: T
  alias Rexla.Idioms.LoopGradient.{Adjoint, Effects, Loop, Precision, Recognition, Sharing, Sweep}
  alias Rexla.{Tree, Value}

  @doc """
  Rewrites `roots`. `traced` is the same program as Nx wrote it, before any other rewrite.
  `limits` are those of `Sweep.limits/0`.
  """
  @spec rewrite([Value.tensor()], [Value.tensor()], Sweep.limits()) :: [Value.tensor()]
  def rewrite(roots, traced, limits \\ Sweep.limits()) do
    nodes = Tree.nodes(traced, :all)
    loops = for %T{data: %Expr{op: :while}} = node <- nodes, do: Loop.new(node)

    case Recognition.candidates(loops, nodes) do
      candidates when candidates == %{} ->
        roots

      candidates ->
        program = %{candidates: candidates, loops: loops, limits: limits}
        Tree.tracing(fn -> Tree.map(roots, :all, &replace(&1, program)) end)
    end
  end

  @doc "Runs a loop once for both its results and its tape. Nx cannot differentiate what this gives."
  @spec share([Value.tensor()]) :: [Value.tensor()]
  def share(roots), do: Sharing.rewrite(roots, Sweep.limits().known)

  # A gradient loop becomes a tuple of its cotangents, which the `elem` nodes above it then look into.
  defp replace(%T{data: %Expr{op: :while}} = node, program) do
    with {:ok, loop} <- Map.fetch(program.candidates, Loop.id(Loop.new(node))),
         {:ok, forward} <- Recognition.forward(loop) do
      {state, cotangents} = Loop.halves(Loop.initial(node))
      cotangents = Enum.map(cotangents, &Precision.unrounded/1)
      results = Adjoint.reverse(forward, state, cotangents, program.limits)
      results = with_hooks(results, loop, state, program.loops)
      Tree.metadata_like(node, {}, %{__MODULE__ => results})
    else
      :error -> node
    end
  end

  defp replace(%T{data: %Expr{op: :elem, args: [tuple, position]}} = node, _program) do
    case tuple.data.args do
      [_, %{__MODULE__ => results}] ->
        Precision.declare(Enum.at(results, position - length(results)), node.type)

      _ ->
        node
    end
  end

  defp replace(node, _program), do: Precision.defer(node)

  # The sweeps call no hook of the forward body. Where the program has no other run of that body,
  # one is added for its hooks alone.
  defp with_hooks(results, loop, state, loops) do
    written = Recognition.written(loop)

    if Enum.empty?(Effects.hooks([written.condition | written.body])) or
         Enum.any?(loops, &Loop.prefix?(&1, loop)) do
      results
    else
      [run | _] = Loop.run(written, Enum.take(state, length(written.parameters)))
      Effects.after_running(results, run)
    end
  end
end
