defmodule Rexla.Value do
  @moduledoc false
  # A tensor in a graph that is being written: either a statement that is in the graph already,
  # and so has an `id`, or a small tree of statements still to be added. The helpers leave out
  # statements that would change nothing.
  #
  # Two kinds of value know more than their type holds. A constant has the number that was written,
  # and a sum of narrow floats has its `unrounded` form in `f32`.

  defstruct [:id, :op, :type, :shape, :unrounded, args: [], attributes: []]

  @type t :: %__MODULE__{
          id: non_neg_integer() | nil,
          op: atom(),
          type: Nx.Type.t() | nil,
          shape: tuple() | nil,
          unrounded: t() | nil,
          args: [t()],
          attributes: keyword()
        }

  @typedoc "`Nx.Tensor.t()` allows only data that has no fields, which no real tensor is."
  @type tensor :: %Nx.Tensor{}
  @type spec :: {Nx.Type.t(), tuple()}

  @doc "The type and shape of a value or a tensor. Vectorized axes count as leading axes."
  @spec spec(t() | tensor()) :: spec()
  def spec(%Nx.Tensor{vectorized_axes: [_ | _]} = tensor), do: spec(Nx.devectorize(tensor))
  def spec(%{type: type, shape: shape}), do: {type, shape}

  @doc "A tensor's type and shape as Nx prints them, such as `f32[2][3]`."
  @spec describe(tensor()) :: String.t()
  def describe(tensor), do: Rexla.Format.tensor(spec(tensor))

  @spec new(atom(), [t()], keyword(), spec()) :: t()
  def new(op, args, attributes \\ [], {type, shape}) do
    %__MODULE__{op: op, args: args, attributes: attributes, type: type, shape: shape}
  end

  @doc "The results of an op that has several and calls no host, so that Rust merges its copies."
  @spec several(atom(), [t()], keyword(), [spec()]) :: [t()]
  def several(op, args, attributes, specs),
    do: results(%__MODULE__{op: op, args: args, attributes: attributes}, specs)

  @spec results(t(), [spec()]) :: [t()]
  def results(source, specs), do: Enum.with_index(specs, &new(:result, [source], [index: &2], &1))

  @doc "`value` is a number for every element, or the bytes of all of them on a device."
  @spec constant(term(), spec()) :: t()
  def constant(%Complex{re: re, im: im}, {{:c, _} = type, shape} = spec) do
    part = {Nx.Type.to_real(type), shape}
    new(:complex, [constant(re, part), constant(im, part)], spec)
  end

  def constant(%Complex{re: re}, spec), do: constant(re, spec)

  def constant(value, {type, _} = spec),
    do: new(:const, [], [value: Rexla.Compat.constant(value, type)], spec)

  @doc "The finite real number that a constant was made from, or `nil`."
  @spec number(t()) :: number() | nil
  def number(%{op: :const, attributes: [value: value]}) when is_number(value), do: value
  def number(%__MODULE__{}), do: nil

  @doc "The integer that fills a constant, or `nil`."
  @spec integer(t()) :: integer() | nil
  def integer(value) do
    number = number(value)
    if is_integer(number) and holds?(value.type, number), do: number
  end

  @doc "An integer constant that is too large for Nx's `s32` gets a type that it fits."
  @spec whole(t()) :: t()
  def whole(%{type: {:s, 32}, shape: shape} = value) do
    number = number(value)

    cond do
      not out_of_range?(number, {:s, 32}) -> value
      type = Enum.find([s: 64, u: 64], &holds?(&1, number)) -> constant(number, {type, shape})
      true -> constant(number * 1.0, {{:f, 64}, shape})
    end
  end

  def whole(value), do: value

  @doc "Whether `type` represents each element that `value` may have exactly."
  @spec fits?(t(), Nx.Type.t()) :: boolean()
  def fits?(%{type: type}, type), do: true

  def fits?(%{type: {kind, bits}} = value, type) do
    case {integer(value), kind} do
      {nil, :u} -> holds?(type, 2 ** bits - 1)
      {nil, :s} -> holds?(type, -(2 ** (bits - 1)))
      {nil, _float} -> match?({:f, wider} when wider > bits, type)
      {integer, _} -> holds?(type, integer)
    end
  end

  @doc "Whether `type` represents `integer`, and all between it and 0, exactly."
  @spec holds?(Nx.Type.t(), integer()) :: boolean()
  def holds?({:u, bits}, integer), do: integer >= 0 and integer < 2 ** bits
  def holds?({:s, bits}, integer), do: integer >= -(2 ** (bits - 1)) and integer < 2 ** (bits - 1)
  def holds?({:f, 64}, integer), do: abs(integer) <= 2 ** 53
  def holds?({:f, 32}, integer), do: abs(integer) <= 2 ** 24
  def holds?({:f, 16}, integer), do: abs(integer) <= 2 ** 11
  def holds?({:bf, 16}, integer), do: abs(integer) <= 2 ** 8
  def holds?(_type, _integer), do: false

  @doc """
  Whether a constant of `type` would lose `number` altogether. Nx gives every integer in a program
  the type `s32`, and a float the type of the tensor that it meets, whatever their size.
  """
  @spec out_of_range?(term(), Nx.Type.t()) :: boolean()
  def out_of_range?(number, {:s, 32}) when is_integer(number), do: not holds?({:s, 32}, number)

  def out_of_range?(number, type) do
    case range(type) do
      {underflow, overflow} when is_number(number) and number != 0 ->
        abs(number) <= underflow or abs(number) >= overflow

      _ ->
        false
    end
  end

  @doc """
  For a float with less range than `f32`, the magnitudes at which a number rounds to 0, and at
  which it rounds past the greatest finite one.
  """
  @spec range(Nx.Type.t()) :: {float(), float()} | nil
  def range({:f, 16}), do: {2.0 ** -25, 65_520.0}
  def range({:f, 8}), do: {2.0 ** -17, 61_440.0}
  def range({:f8_e4m3fn, 8}), do: {2.0 ** -10, 464.0}
  def range(_type), do: nil

  @spec convert(t(), Nx.Type.t()) :: t()
  def convert(%{type: type} = value, type), do: value
  def convert(value, type), do: new(:convert, [whole(value)], {type, value.shape})

  @spec reshape(t(), tuple()) :: t()
  def reshape(%{shape: shape} = value, shape), do: value

  def reshape(%{type: type, unrounded: unrounded} = value, shape) do
    if number = number(value),
      do: constant(number, {type, shape}),
      else: %{
        new(:reshape, [value], {type, shape})
        | unrounded: unrounded && reshape(unrounded, shape)
      }
  end

  @spec transpose(t(), [non_neg_integer()]) :: t()
  def transpose(value, axes) do
    if axes == Enum.sort(axes),
      do: value,
      else: new(:transpose, [value], [axes: axes], {value.type, extents(value.shape, axes)})
  end

  @doc "A `u8` that is not 0 exactly where `value` is not."
  @spec truth(t()) :: t()
  def truth(%{type: {:u, 8}} = value), do: value
  def truth(value), do: new(:nonzero, [whole(value)], {{:u, 8}, value.shape})

  @doc "The shape made of these axes of `shape`."
  @spec extents(tuple(), [non_neg_integer()]) :: tuple()
  def extents(shape, axes), do: axes |> Enum.map(&elem(shape, &1)) |> List.to_tuple()
end
