defmodule Rexla.Quantization.Layout do
  @moduledoc false
  # How a matrix of N rows and K inputs is stored, in groups of G inputs that share a scale.
  #
  #   4 bits   codes s32[N, K/8]: input k is bits 4 * (k % 8) and up of word k / 8, less 8
  #   8 bits   codes s8[N, K]
  #   scales   f16[N, K/G], or f32 if one does not fit
  #
  # The tensors' types and shapes say which it is, so nothing else is stored.

  import Nx.Defn

  @enforce_keys [:bits, :group_size]
  defstruct @enforce_keys

  @type t :: %__MODULE__{bits: 4 | 8, group_size: pos_integer()}

  @doc """
  The nearest layout to the one asked for that divides `inputs`: smaller groups, else one group for
  each row, and 8 bits if a row is not a whole number of words.
  """
  @spec fit(pos_integer(), 4 | 8, pos_integer()) :: t()
  def fit(inputs, bits, group_size) do
    bits = if rem(inputs, 8) == 0, do: bits, else: 8
    sizes = min(group_size, inputs)..8//if(bits == 4, do: -8, else: -1)
    %__MODULE__{bits: bits, group_size: Enum.find(sizes, inputs, &(rem(inputs, &1) == 0))}
  end

  @doc "Templates of the codes and the scales of a matrix."
  @spec templates(t(), {pos_integer(), pos_integer()}) :: {Nx.Tensor.t(), Nx.Tensor.t()}
  def templates(%{bits: bits, group_size: size}, {rows, inputs}) do
    codes =
      if bits == 4,
        do: Nx.template({rows, div(inputs, 8)}, :s32),
        else: Nx.template({rows, inputs}, :s8)

    {codes, Nx.template({rows, div(inputs, size)}, :f16)}
  end

  @doc "The shape of the matrix that these hold, or `nil` if they are not codes and scales."
  @spec shape(Nx.Tensor.t(), Nx.Tensor.t()) :: {pos_integer(), pos_integer()} | nil
  def shape(%{shape: {rows, _}, type: type} = codes, %{shape: {rows, groups}, type: scale_type})
      when type in [{:s, 8}, {:s, 32}] and scale_type in [{:f, 16}, {:f, 32}],
      do: if(rem(inputs(codes), groups) == 0, do: {rows, inputs(codes)})

  def shape(_codes, _scales), do: nil

  @doc "The number of weights in a row of `codes`."
  @spec inputs(Nx.Tensor.t()) :: pos_integer()
  def inputs(%{type: {:s, 32}} = codes), do: Nx.axis_size(codes, -1) * 8
  def inputs(%{type: {:s, 8}} = codes), do: Nx.axis_size(codes, -1)

  @doc "The codes of a matrix of whole numbers that fit `bits`."
  @spec pack(Nx.Tensor.t(), 4 | 8) :: Nx.Tensor.t()
  deftransform pack(values, bits) do
    if bits == 8 do
      Nx.as_type(values, :s8)
    else
      nibbles =
        values |> Nx.add(8) |> Nx.as_type(:u32) |> Nx.reshape({Nx.axis_size(values, 0), :auto, 8})

      shifts = Nx.multiply(Nx.iota({8}, type: :u32), 4)
      nibbles |> Nx.left_shift(shifts) |> Nx.sum(axes: [-1]) |> Nx.bitcast(:s32)
    end
  end

  @doc "The weights of any number of rows."
  @spec dequantize(Nx.Tensor.t(), Nx.Tensor.t(), Nx.Type.t()) :: Nx.Tensor.t()
  def dequantize(codes, scales, type) do
    {inputs, groups} = {inputs(codes), Nx.axis_size(scales, -1)}
    leading = codes |> Nx.shape() |> Tuple.to_list() |> Enum.drop(-1)

    codes
    |> unpack()
    |> Nx.reshape(List.to_tuple(leading ++ [groups, div(inputs, groups)]))
    |> Nx.as_type(:f32)
    |> Nx.multiply(scales |> Nx.as_type(:f32) |> Nx.new_axis(-1))
    |> Nx.reshape(List.to_tuple(leading ++ [inputs]))
    |> Nx.as_type(type)
  end

  defnp unpack(codes) do
    case Nx.type(codes) do
      {:s, 8} -> codes
      {:s, 32} -> (Nx.new_axis(codes, -1) >>> (Nx.iota({8}) * 4) &&& 15) - 8
    end
  end
end
