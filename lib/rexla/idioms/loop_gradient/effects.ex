defmodule Rexla.Idioms.LoopGradient.Effects do
  @moduledoc false
  # A gradient runs a loop's body several times over, and its hooks must be called only once.

  import Rexla.Compat, only: [is_hook: 1]
  alias Rexla.{Compat, Tree}

  @typep tensor :: Rexla.Value.tensor()

  @doc "The ids of the hooks under `roots`."
  @spec hooks([tensor()]) :: MapSet.t()
  def hooks(roots) do
    for %{data: %{op: op, id: id}} when is_hook(op) <- Tree.nodes(roots, :all),
        into: MapSet.new(),
        do: id
  end

  @doc "Whether `roots` call the host, which may then see any value."
  @spec any?([tensor()]) :: boolean()
  def any?(roots),
    do: Enum.any?(Tree.nodes(roots, :all), &(is_hook(&1.data.op) or &1.data.op == :runtime_call))

  @doc "Puts its value in the place of each of these hooks."
  @spec without([tensor()], MapSet.t()) :: [tensor()]
  def without(roots, hooks),
    do: roots |> Tree.rewrite(:all, fn old, new, _ -> bypass(old.data, new, hooks) end) |> elem(0)

  @doc "The same values, which have `effect` computed along with them."
  @spec after_running([tensor()], tensor()) :: [tensor()]
  def after_running(values, effect) do
    [effect | values]
    |> List.to_tuple()
    |> Nx.Defn.Kernel.custom_grad(values, &tl(Tuple.to_list(&1)))
    |> Tuple.to_list()
    |> tl()
  end

  defp bypass(%{op: :elem, args: [tuple, at]}, node, hooks),
    do: if(tuple.data.id in hooks, do: Enum.at(values(hd(node.data.args)), at), else: node)

  defp bypass(_old, %{type: {:tuple, _}} = node, _hooks), do: node
  defp bypass(%{id: id}, node, hooks), do: if(id in hooks, do: hd(values(node)), else: node)

  defp values(hook), do: hook.data |> Compat.hook_steps() |> elem(1) |> Tree.leaves()
end
