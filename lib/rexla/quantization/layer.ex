defmodule Rexla.Quantization.Layer do
  @moduledoc false
  # A node of an Axon model that has parameters, with the path of those in the model's state.

  @enforce_keys [:path, :node, :kind, :last?, :quantized?]
  defstruct @enforce_keys

  @typedoc "The names of the blocks around a layer, then its own. A parameter's key adds its name."
  @type path :: [String.t()]

  @typedoc "`:last?` is whether no dense layer comes after it."
  @type t :: %__MODULE__{
          path: path(),
          node: struct(),
          kind: :dense | :dense_transposed | :embedding | nil,
          last?: boolean(),
          quantized?: boolean()
        }

  @spec name(t() | path()) :: String.t()
  def name(%__MODULE__{path: path}), do: name(path)
  def name(path), do: Enum.join(path, ".")

  @spec key(t(), String.t()) :: path()
  def key(%__MODULE__{path: path}, parameter), do: path ++ [parameter]

  @doc "The axis of the kernel that groups run along: a dense layer's inputs, or an embedding's features."
  @spec input_axis(t()) :: 0 | 1
  def input_axis(%__MODULE__{kind: kind}), do: if(kind == :dense, do: 0, else: 1)

  @doc "The shape of `kernel` with the axis of its groups last."
  @spec matrix_shape(t(), Nx.Tensor.t()) :: {pos_integer(), pos_integer()}
  def matrix_shape(layer, %{shape: shape}),
    do: {elem(shape, 1 - input_axis(layer)), elem(shape, input_axis(layer))}
end
