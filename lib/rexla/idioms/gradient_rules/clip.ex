defmodule Rexla.Idioms.GradientRules.Clip do
  @moduledoc false
  # Nx 0.12 writes the gradient of `clip` as g * select(mask, g, 0), which has the cotangent twice.
  # The second becomes 1. The product itself is left alone, since Nx moves constant factors out of it.

  alias Nx.Defn.{Expr, Tree}
  alias Nx.Tensor, as: T
  alias Rexla.Idioms.GradientRules

  @spec repairs([Rexla.Value.tensor()], GradientRules.users()) :: GradientRules.repairs()
  def repairs(nodes, users) do
    selects = selects(nodes)
    clips = for %T{data: %Expr{op: :clip, args: args}} <- nodes, into: MapSet.new(), do: ids(args)

    found = faulty_selects(selects, clips, users)
    twice? = Enum.any?(selects, &differentiated?(&1, clips, users))

    cond do
      (found == [] and not twice?) or not faulty?() ->
        []

      twice? ->
        raise ArgumentError,
              "cannot compute a second derivative through Nx.clip/3, whose gradient is wrong in " <>
                "this version of Nx. Use Nx.min/2 and Nx.max/2, or Nx 0.13"

      true ->
        for select <- found, do: {select.data.id, &repair/1}
    end
  end

  defp selects(nodes) do
    for %T{data: %Expr{op: :select, args: [mask, _, zero]}} = node <- nodes,
        match?(%Expr{op: :constant, args: [+0.0]}, zero.data) and zero.shape == {},
        form <- forms(mask),
        do: {node, form}
  end

  defp faulty_selects(selects, clips, users) do
    {inside, known} =
      Enum.unzip(
        for {node, {:inside, clip}} <- selects,
            clip in clips or not selects_compared?(node),
            squared?(node, users, clip in clips),
            do: {node, clip}
      )

    # The masks of the limits are too plain to be known by themselves.
    limits =
      for [x, low, high] <- Enum.concat(clips, known),
          form <- [{:below, [x, low, high]}, {:above, [x, high]}],
          into: MapSet.new(),
          do: form

    cotangents = MapSet.new(inside, &selected/1)

    inside ++
      for {node, form} <- selects,
          form in limits and (selected(node) in cotangents or not selects_compared?(node)),
          squared?(node, users, true),
          do: node
  end

  # A mask has a second select once Nx has differentiated the faulty gradient in its turn.
  defp differentiated?({%T{data: %Expr{args: [mask | _]}}, {kind, clip}}, clips, users) do
    kind == :inside and clip in clips and
      Enum.count(users[mask.data.id], &(&1.data.op == :select)) > 1
  end

  # What a mask may say of a clip's operand, given by the ids of that and the limits.
  defp forms(%T{data: %Expr{op: :bitwise_and, args: [left, right]}}) do
    with %Expr{op: :greater, args: [a, b]} <- left.data,
         %Expr{op: :less, args: [same, %T{shape: {}} = high]} when same.data.id == a.data.id <-
           right.data do
      [
        {:below, ids([b, a, high])}
        | if(b.shape == {}, do: [{:inside, ids([a, b, high])}], else: [])
      ]
    else
      _ -> []
    end
  end

  defp forms(%T{data: %Expr{op: :less, args: [%T{shape: {}} = high, x]}}),
    do: [{:above, ids([x, high])}]

  defp forms(_mask), do: []

  defp squared?(%T{data: %Expr{id: id, args: [mask, g, _]}} = select, users, clipped?) do
    products = Map.get(users, id, [])

    products != [] and Enum.all?(products, &(&1.data.op == :multiply)) and
      match?([_], users[mask.data.id]) and
      Enum.any?(products, &has_factor?(&1, g, select, users, clipped?))
  end

  # Users often select the value that they compare. So does the gradient of `x * clip(x)`.
  defp selects_compared?(%T{data: %Expr{args: [mask, g, _]}}),
    do: g.data.op != :constant and g.data.id in ids(Enum.flat_map(compared(mask), & &1.data.args))

  defp selected(%T{data: %Expr{args: [_, g, _]}}), do: g.data.id

  defp compared(%T{data: %Expr{op: :bitwise_and, args: comparisons}}), do: comparisons
  defp compared(comparison), do: [comparison]

  # A constant cotangent has the whole shape, and may have been merged with other constants.
  defp has_factor?(product, %T{data: %Expr{op: :constant}} = g, select, users, clipped?) do
    constants =
      for %T{data: %Expr{op: :multiply, args: [factor, _]}} <- [
            product | Map.get(users, product.data.id, [])
          ],
          factor.data.op == :constant,
          do: factor.data.args

    g.shape == select.shape and
      if(clipped? or g.shape != {}, do: constants != [], else: g.data.args in constants)
  end

  defp has_factor?(product, g, _select, _users, _clipped?) do
    variable =
      case g.data do
        %Expr{op: :multiply, args: [%T{data: %Expr{op: :constant}}, rest]} -> rest
        %Expr{} -> g
      end

    variable.data.id in ids(product.data.args)
  end

  defp repair(%T{data: %Expr{args: [mask, _, zero]}} = select),
    do: Tree.put_args(select, [mask, Expr.tensor(1.0), zero])

  defp faulty? do
    gradient = fn x, g -> Nx.Defn.grad(x, &Nx.multiply(Nx.clip(&1, 0.0, 1.0), g)) end

    case Nx.Defn.debug_expr_apply(gradient, [0.5, 0.5]).data do
      %Expr{op: :multiply, args: args} -> Enum.any?(args, &(&1.data.op == :select))
      %Expr{} -> false
    end
  end

  defp ids(nodes), do: Enum.map(nodes, & &1.data.id)
end
