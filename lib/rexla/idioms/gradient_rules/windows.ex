defmodule Rexla.Idioms.GradientRules.Windows do
  @moduledoc false
  # The gradients of `window_max` and `window_min`, which forget the dilations, and those of the window
  # scatters, in which the padding can win.

  alias Nx.Defn.{Expr, Tree}
  alias Nx.Tensor, as: T
  alias Rexla.Idioms.GradientRules

  @pools %{window_scatter_max: :window_max, window_scatter_min: :window_min}

  @spec repairs([Rexla.Value.tensor()], GradientRules.users()) :: GradientRules.repairs()
  def repairs(nodes, users), do: dilations(nodes, users) ++ paddings(nodes)

  # Only the pool itself still has its dilations, so the program must use its value.
  defp dilations(nodes, users) do
    for %T{data: %Expr{op: op, id: id, args: [x, _, initial, window, opts]}}
        when is_map_key(@pools, op) <- nodes,
        initial.data.op == :constant and initial.data.args == [0],
        candidates = pools(users[x.data.id], @pools[op], window, opts),
        Enum.any?(List.flatten(candidates), &(&1 > 1)),
        do: {id, &dilate(&1, candidates)}
  end

  defp pools(nodes, op, window, opts) do
    for %T{data: %Expr{op: ^op, args: [_, ^window, own]}} <- nodes,
        own[:padding] == opts[:padding] and own[:strides] == opts[:strides],
        uniq: true,
        do: own[:window_dilations]
  end

  defp dilate(%T{data: %Expr{args: args}} = scatter, [dilations]),
    do: Tree.put_args(scatter, List.update_at(args, -1, &[{:window_dilations, dilations} | &1]))

  defp dilate(_scatter, _several) do
    raise ArgumentError,
          "cannot compute the gradient of two pools of one tensor that differ only in " <>
            ":window_dilations, which Nx leaves out of it. Give each pool an operand of its own, " <>
            "such as Nx.negate(Nx.negate(x))"
  end

  # Nx stacks the windows of the padded operand, and looks each one's winner up in the same stack of
  # a padded iota.
  defp paddings(nodes) do
    for %T{data: %Expr{op: :block, args: [%Nx.Block.TakeAlongAxis{}, [places, at] | _]}} <- nodes,
        %Expr{op: :pad, args: [%T{data: %Expr{op: :iota}} | _]} <- [windowed(places)],
        %Expr{op: :reshape, args: [%T{data: choice}]} <- [at.data],
        %Expr{op: op, args: [windows, _]} when op in [:argmax, :argmin] <- [choice],
        %Expr{op: :pad, id: id} <- [windowed(windows)] do
      {id,
       fn %T{data: %Expr{args: [x, _, edges]}} = pad ->
         Tree.put_args(pad, [x, loser(op, pad.type), edges])
       end}
    end
  end

  defp windowed(%T{data: %Expr{op: :stack, args: [[window | _], 0]}}), do: source(window.data)
  defp windowed(_node), do: nil

  defp source(%Expr{op: op, args: [node | _]}) when op in [:reshape, :slice],
    do: source(node.data)

  defp source(expr), do: expr

  defp loser(:argmax, type), do: Nx.Constants.min(type)
  defp loser(:argmin, type), do: Nx.Constants.max(type)
end
