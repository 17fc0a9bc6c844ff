defmodule Bench.Row do
  @moduledoc """
  One workload on one set of shapes. Inputs are only described here, and each side makes them.

    * `:workload` - the name of a function under `workloads/`, which takes `:inputs` and `:options`
    * `:work` - the `:bytes`, `:flops` or `:tokens` of a call
    * `:group` - which targets count the row. A `:probe` measures the machine
    * `:count` - its weight in a total
    * `:type`, `:precision`, `:stages` - what its tolerance follows from
    * `:check` - `:close`, `:exact`, or `:distribution` for random numbers
    * `:outputs` - the positions of the results to compare, if some are not unique
    * `:reference` - the side that all others are compared with, if it ran. Otherwise the first is
    * `:mode` - `:jit`, `:eager`, `:program` for a jitted function under `workloads/programs/`, or
      `:model` for a function that loads a model and returns a call
    * `:timed` - `:warm` calls, only the `:first`, or `:both`, in a new OS process
    * `:memory` - whether the peak memory of a call is measured, in Rexla and PyTorch
    * `:copies` - how many sets of inputs the calls go round
  """

  defstruct [:name, :workload, :inputs, :work, :group, :outputs, :reference] ++
              [options: %{}, type: :f32, precision: :highest, stages: 1, check: :close] ++
              [mode: :jit, timed: :warm, copies: 1, count: 1, sides: [:rexla, :jax, :torch]] ++
              [memory: false]

  @type t :: %__MODULE__{}
  @type input :: %{required(:shape) => [pos_integer()], optional(atom()) => term()}

  @spec new(String.t(), atom(), list(), keyword()) :: t()
  def new(name, workload, inputs, fields \\ []) do
    {inputs, _count} = seed(inputs, 1)
    struct!(%__MODULE__{name: name, workload: workload, inputs: inputs}, fields)
  end

  @doc """
  Floats, uniform within `:spread` of `:centre`. With `:diagonal`, a matrix is added to its transpose
  and to that multiple of the identity. `:kernel` lets a side store a filter in the order it likes.
  """
  @spec floats([pos_integer()], atom(), keyword()) :: input()
  def floats(shape, type \\ :f32, fields \\ []),
    do: Enum.into(fields, %{shape: shape, type: type, centre: 0.0, spread: 1.0})

  @doc "Weights whose last axis is the output's, scaled to keep the variance of what they multiply."
  @spec weights([pos_integer()], atom()) :: input()
  def weights(shape, type \\ :f32) do
    spread = :math.sqrt(3 * List.last(shape) / Enum.product(shape))
    floats(shape, type, spread: spread, kernel: length(shape) == 4)
  end

  @spec integers([pos_integer()], Range.t(), :s32 | :s8) :: input()
  def integers(shape, range, type \\ :s32),
    do: %{shape: shape, type: type, first: range.first, count: Range.size(range)}

  @spec bytes(input() | list()) :: pos_integer()
  def bytes(inputs) when is_list(inputs), do: Enum.sum_by(inputs, &bytes/1)
  def bytes(%{shape: shape, type: type}), do: Enum.product(shape) * width(type)

  @doc "What a side needs to know."
  @spec request(t()) :: map()
  def request(row), do: Map.take(row, ~w(workload inputs options type precision mode copies)a)

  defp width(:s8), do: 1
  defp width(:bf16), do: 2
  defp width(:f64), do: 8
  defp width(_type), do: 4

  # Each tensor starts at its own place in the sequence.
  defp seed(%{shape: _} = input, n),
    do: {Map.put(input, :start, rem(n * 2_654_435_761, 2 ** 31)), n + 1}

  defp seed(list, n) when is_list(list), do: Enum.map_reduce(list, n, &seed/2)

  defp seed(map, n) do
    {keys, values} = map |> Enum.sort() |> Enum.unzip()
    {values, n} = seed(values, n)
    {Map.new(Enum.zip(keys, values)), n}
  end
end
