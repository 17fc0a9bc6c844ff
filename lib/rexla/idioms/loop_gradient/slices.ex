defmodule Rexla.Idioms.LoopGradient.Slices do
  @moduledoc false
  # Keeps the cotangent of a slice of a large tensor from costing the whole tensor, which
  # would make a scan over a sequence quadratic.

  alias Nx.Defn.Expr
  alias Nx.Tensor, as: T
  alias Rexla.Idioms.LoopGradient.Loop
  alias Rexla.Tree

  @typep tensor :: Rexla.Value.tensor()

  @doc """
  Nx writes the gradient of a slice or a gather as an update of zeros, and adds that to the rest of
  the gradient. This updates the rest instead, which happens in place.
  """
  @spec accumulate_in_place([tensor()]) :: [tensor()]
  def accumulate_in_place(roots) do
    Tree.map(roots, :scope, fn
      %T{data: %Expr{op: :add, args: [a, b]}} = sum when a.shape == b.shape ->
        case {sparse?(a), sparse?(b)} do
          {false, true} -> add(Nx.as_type(Tree.bare(a), sum.type), b)
          {true, false} -> add(Nx.as_type(Tree.bare(b), sum.type), a)
          _ -> sum
        end

      node ->
        node
    end)
  end

  @doc """
  The results of a `cond` between lists of cotangents, the last branch first. Where every branch gives
  zeros or updates of zeros, only the parts leave the branches, so that they can be added in place.
  """
  @spec branch([tensor()], [[tensor()]]) :: [tensor()]
  def branch(tests, branches) do
    {columns, builders} = branches |> Enum.zip_with(&exported/1) |> Enum.unzip()

    results =
      case columns |> Enum.concat() |> Enum.zip_with(&List.to_tuple/1) do
        [] -> []
        [last | others] -> tests |> Enum.zip(others) |> Expr.cond(last) |> Tree.leaves()
      end

    {cotangents, []} =
      Enum.map_reduce(Enum.zip(columns, builders), results, fn {own, build}, results ->
        {own, results} = Enum.split(results, length(own))
        {build.(own), results}
      end)

    cotangents
  end

  @doc """
  The body, with state that it leaves alone taken from an inner loop that leaves it alone too. That
  loop then adds to the running cotangent, where it would have started from zeros of its own.
  """
  @spec through_inner_loops(Loop.t()) :: [tensor()]
  def through_inner_loops(loop) do
    depths = Tree.depths(loop.body)

    passed =
      for %T{type: {:tuple, _}, data: %Expr{op: :while}} = node <- Tree.nodes(loop.body, :scope),
          depths[node.data.id] == 0,
          inner = Loop.new(node),
          initial = Loop.initial(node),
          results = Tuple.to_list(Expr.tuple(node, initial)),
          [value, parameter, next, result] <-
            Enum.zip_with([initial, inner.parameters, inner.body, results], & &1),
          value.data.op == :parameter and parameter.data.id == next.data.id,
          into: %{},
          do: {value.data.id, result}

    Enum.map(loop.body, &Map.get(passed, &1.data.id, &1))
  end

  @doc "What putting `part` at `starts` would overwrite."
  @spec under(tensor(), [tensor()], tensor()) :: tensor()
  def under(target, starts, part) do
    # Without the metadata Nx would merge a slice of a slice, and add their starts before clamping.
    target |> Tree.bare() |> Expr.metadata(%{}) |> Nx.slice(starts, Tuple.to_list(part.shape))
  end

  # What the branches give for one cotangent, each result as a list by branch, and a function that
  # makes the cotangent out of those results.
  defp exported([like | _] = values) do
    if Enum.all?(values, &(Loop.zero?(&1) or sparse?(&1))) do
      updates =
        for {value, owner} <- Enum.with_index(values), update <- terms(value), do: {update, owner}

      columns =
        for {update, owner} <- updates, operand <- tl(Tree.operands(update, :scope)) do
          operand = Tree.bare(operand)

          values
          |> Enum.map(fn _ -> Loop.zeros(operand.shape, operand.type) end)
          |> List.replace_at(owner, operand)
        end

      {columns, &imported(Enum.map(updates, fn {update, _} -> update end), &1, like)}
    else
      {[values], &hd/1}
    end
  end

  defp imported(updates, operands, like) do
    {updates, []} =
      Enum.map_reduce(updates, operands, fn update, operands ->
        {args, operands} =
          Nx.Defn.Tree.apply_args(update, [hd(update.data.args) | operands], fn _,
                                                                                [next | rest] ->
            {next, rest}
          end)

        {Tree.bare(Nx.Defn.Tree.put_args(update, args)), operands}
      end)

    Enum.reduce(updates, Loop.zeros(like.shape, like.type), &Nx.add/2)
  end

  defp terms(%T{data: %Expr{op: :constant}}), do: []
  defp terms(%T{data: %Expr{op: :add, args: args}}), do: Enum.flat_map(args, &terms/1)
  defp terms(update), do: [update]

  defp sparse?(%T{data: %Expr{op: op, args: [target | _]}}) when op in [:put_slice, :indexed_add],
    do: Loop.zero?(target)

  defp sparse?(%T{data: %Expr{op: :add, args: [a, b]}}),
    do: a.shape == b.shape and a.data.id != b.data.id and sparse?(a) and sparse?(b)

  defp sparse?(_node), do: false

  defp add(total, %T{data: %Expr{op: :add, args: [a, b]}}), do: total |> add(a) |> add(b)

  defp add(total, %T{data: %Expr{op: :indexed_add, args: [_, indices, part, opts]}}),
    do: Nx.indexed_add(total, Tree.bare(indices), Tree.bare(part), opts)

  defp add(total, %T{data: %Expr{op: :put_slice, args: [_, starts, part]}}) do
    starts = Enum.map(starts, &Tree.bare/1)
    sum = Nx.add(under(total, starts, part), Tree.bare(part))
    Nx.put_slice(total, starts, sum)
  end
end
