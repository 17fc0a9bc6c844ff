defmodule Bench.Cliffs.Input do
  @moduledoc """
  An operand of a case, described. Its `:values` are `:any`, `{:below, n}` for indices and flags, or
  `:definite` for symmetric matrices that every factorisation accepts.
  """

  alias Bench.Tensors

  @enforce_keys [:shape, :type]
  defstruct [:shape, :type, values: :any]

  @type t :: %__MODULE__{}

  @spec new(tuple(), Nx.Type.t(), term()) :: t()
  def new(shape, type, values \\ :any), do: %__MODULE__{shape: shape, type: type, values: values}

  @spec template(t()) :: Nx.Tensor.t()
  def template(input), do: Nx.template(input.shape, input.type)

  @spec text(t()) :: String.t()
  def text(input),
    do: "#{Nx.Type.to_string(input.type)}[#{Enum.join(Tuple.to_list(input.shape), ",")}]"

  @doc "The tensor, on the CPU. Each `position` gives other values."
  @spec make(t(), non_neg_integer()) :: Nx.Tensor.t()
  def make(input, position),
    do: Rexla.jit_apply(&values(input, &1), [Nx.u32(position * 2 ** 24)], client: :host)

  defp values(%{values: {:below, n}} = input, start), do: integers(input, start, 0, n)

  defp values(%{values: :definite, shape: shape} = input, start) do
    x = values(%{input | values: :any}, start)
    diagonal = Nx.multiply(Nx.eye(shape, type: input.type), 2 * Nx.axis_size(x, -1))
    x |> Nx.add(Nx.LinAlg.adjoint(x)) |> Nx.add(diagonal)
  end

  defp values(%{type: {:c, _} = type} = input, start) do
    real = %{input | type: Nx.Type.to_real(type)}
    Nx.complex(values(real, start), values(real, Nx.add(start, 2 ** 23)))
  end

  defp values(%{type: {kind, bits}} = input, start) when kind in [:s, :u],
    do: integers(input, start, 1, min(2 ** (bits - 1) - 1, 1_000_000))

  # From 0.1 to 0.9, where nearly every function is defined.
  defp values(input, start),
    do: Tensors.floats(start, 0.4 / 2 ** 23, 0.5, shape: input.shape, type: input.type)

  defp integers(input, start, first, count),
    do: start |> Tensors.integers(first, count, shape: input.shape) |> Nx.as_type(input.type)
end
