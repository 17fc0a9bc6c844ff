defmodule Rexla.Idioms.LoopGradient.Undo do
  @moduledoc false
  # An undo log for a buffer that a loop updates by parts. The backward sweep starts from the final
  # buffer and puts back what each iteration overwrote, so no earlier version has to be stored.

  alias Nx.Defn.Expr
  alias Nx.Tensor, as: T
  alias Rexla.Idioms.LoopGradient.Slices
  alias Rexla.Tree

  @typep tensor :: Rexla.Value.tensor()

  @doc """
  The updates of small parts that make `next` out of `parameter`, the last first. It is `nil` if `next`
  comes about in any other way.
  """
  @spec updates(tensor(), tensor(), (tensor() -> tensor())) :: [tensor()] | nil
  def updates(next, parameter, origin) do
    case origin.(next) do
      %T{data: %Expr{id: id}} when id == parameter.data.id ->
        []

      %T{data: %Expr{op: op, args: [target, _, part | _]}} = update
      when op in [:put_slice, :indexed_put, :indexed_add] ->
        earlier =
          2 * Nx.flat_size(part) < Nx.flat_size(target) && updates(target, parameter, origin)

        if earlier, do: [update | earlier]

      _ ->
        nil
    end
  end

  @doc "What undoes an update: the part that it overwrites, and the tensors that say where."
  @spec record(tensor()) :: [tensor()]
  def record(%T{data: %Expr{op: :put_slice, args: [target, starts, part]}}) do
    starts = Enum.map(starts, &Tree.bare/1)
    [Slices.under(target, starts, part) | starts]
  end

  def record(%T{data: %Expr{args: [target, indices, _, opts]}}),
    do: [Nx.gather(Tree.bare(target), Tree.bare(indices), opts), Tree.bare(indices)]

  @spec revert(tensor(), tensor(), [tensor()]) :: tensor()
  def revert(%T{data: %Expr{op: :put_slice}}, updated, [part | starts]),
    do: Nx.put_slice(updated, starts, part)

  def revert(%T{data: %Expr{args: [_, _, _, opts]}}, updated, [part, indices]),
    do: Nx.indexed_put(updated, indices, part, opts)
end
