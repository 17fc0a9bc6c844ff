defmodule Rexla.Idioms.GradientRules.Windows do
  @moduledoc false
  # The gradients of `window_max` and `window_min`, which forget the dilations, and those of the window
  # scatters, in which the padding can win.

  alias Nx.Defn.Expr
  alias Nx.Tensor, as: T
  alias Rexla.Idioms.GradientRules
  alias Rexla.Tree

  @pools %{window_scatter_max: :window_max, window_scatter_min: :window_min}
  @choices %{argmax: :window_max, argmin: :window_min}

  @spec repairs([Rexla.Value.tensor()], GradientRules.users()) :: GradientRules.repairs()
  def repairs(nodes, users), do: dilations(nodes, users) ++ paddings(nodes)

  # Only the pool itself still has its dilations, so the program must use its value.
  defp dilations(nodes, users) do
    for %T{data: %Expr{op: op, id: id, args: [x, _, initial, window, opts]}}
        when is_map_key(@pools, op) <- nodes,
        initial.data.op == :constant and initial.data.args == [0],
        [dilations] <- [pools(users[x.data.id], @pools[op], window, opts)],
        Enum.any?(dilations, &(&1 > 1)),
        do: {id, &scatter(&1, dilations)}
  end

  defp pools(nodes, op, window, opts) do
    for %T{data: %Expr{op: ^op, args: [_, ^window, own]}} <- nodes,
        own[:padding] == opts[:padding] and own[:strides] == opts[:strides],
        uniq: true,
        do: own[:window_dilations]
  end

  # The gradient of the same pool over a stack of slices, one for each place in the window.
  defp scatter(%T{data: %Expr{op: op, args: [x, g, _, window, opts]}} = node, dilations) do
    [x, g] = Enum.map([x, g], &Tree.bare/1)
    edges = for {low, high} <- opts[:padding], do: {low, high, 0}
    lengths = Enum.zip_with(Tuple.to_list(g.shape), opts[:strides], &((&1 - 1) * &2 + 1))

    places =
      List.foldr(Enum.zip(Tuple.to_list(window), dilations), [[]], fn {size, step}, tails ->
        for at <- 0..(size - 1), tail <- tails, do: [at * step | tail]
      end)

    x
    |> Nx.Defn.grad(fn x ->
      padded = Nx.pad(x, loser(@pools[op], x.type), edges)

      stack =
        Nx.stack(for at <- places, do: Nx.slice(padded, at, lengths, strides: opts[:strides]))

      whole = Tuple.insert_at(Tuple.duplicate(1, Nx.rank(x)), 0, length(places))
      pooled = apply(Nx, @pools[op], [stack, whole])
      Nx.Defn.Kernel.custom_grad(Expr.tensor(0.0), [pooled], fn _ -> [Nx.new_axis(g, 0)] end)
    end)
    |> Nx.as_type(node.type)
  end

  # Nx stacks the windows of the padded operand, and looks each one's winner up in the same stack of
  # a padded iota.
  defp paddings(nodes) do
    for %T{data: %Expr{op: :block, args: [%Nx.Block.TakeAlongAxis{}, [places, at] | _]}} <- nodes,
        %Expr{op: :pad, args: [%T{data: %Expr{op: :iota}} | _]} <- [windowed(places)],
        %Expr{op: :reshape, args: [%T{data: choice}]} <- [at.data],
        %Expr{op: op, args: [windows, _]} when is_map_key(@choices, op) <- [choice],
        %Expr{op: :pad, id: id} <- [windowed(windows)] do
      {id,
       fn %T{data: %Expr{args: [x, _, edges]}} = pad ->
         Nx.Defn.Tree.put_args(pad, [x, loser(@choices[op], pad.type), edges])
       end}
    end
  end

  defp windowed(%T{data: %Expr{op: :stack, args: [[window | _], 0]}}), do: source(window.data)
  defp windowed(_node), do: nil

  defp source(%Expr{op: op, args: [node | _]}) when op in [:reshape, :slice],
    do: source(node.data)

  defp source(expr), do: expr

  defp loser(:window_max, type), do: Nx.Constants.min(type)
  defp loser(:window_min, type), do: Nx.Constants.max(type)
end
