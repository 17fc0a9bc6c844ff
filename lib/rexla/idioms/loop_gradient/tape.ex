defmodule Rexla.Idioms.LoopGradient.Tape do
  @moduledoc false
  # A fixed number of rows for each of several tensors, which loops write and read in place.

  alias Rexla.Idioms.LoopGradient.Loop
  alias Rexla.Tree

  @typep tensor :: Rexla.Value.tensor()
  @type t :: tuple()

  @spec new([tensor()], pos_integer()) :: t()
  def new(row, capacity) do
    List.to_tuple(
      for like <- row,
          do: Loop.zeros(Tuple.insert_at(Tree.bare(like).shape, 0, capacity), like.type)
    )
  end

  @spec write(t(), tensor(), [tensor()]) :: t()
  def write(tape, index, row) do
    tape
    |> Tuple.to_list()
    |> Enum.zip_with(row, &Nx.put_slice(&1, starts(&1, index), Nx.new_axis(Tree.bare(&2), 0)))
    |> List.to_tuple()
  end

  @spec read(t(), tensor()) :: [tensor()]
  def read(tape, index) do
    for rows <- Tuple.to_list(tape), shape = Tuple.delete_at(rows.shape, 0) do
      rows |> Nx.slice(starts(rows, index), [1 | Tuple.to_list(shape)]) |> Nx.reshape(shape)
    end
  end

  @doc "The size of a row, which counts as one byte at least."
  @spec bytes([tensor()]) :: pos_integer()
  def bytes(row), do: row |> Enum.sum_by(&Nx.byte_size(Tree.bare(&1))) |> max(1)

  defp starts(rows, index), do: [index | List.duplicate(0, Nx.rank(rows) - 1)]
end
