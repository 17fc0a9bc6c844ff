defmodule Rexla.CustomCall.Statement do
  @moduledoc false
  # Asks a block for its code, checks the answer, and writes it as a `custom_call`. Scratch memory is
  # a further result, which nothing uses.

  alias Rexla.{Client, Compat, CustomCall, Native, Options, Tree, Value}
  alias Rexla.CustomCall.{Source, Spec}

  # An implementation may not keep to the types that the protocol declares.
  @dialyzer :no_match

  @platforms [ptx: :cuda, cubin: :cuda, library: :host]
  @null <<0::64>>

  @enforce_keys [:entry, :source, :types, :results, :attributes]
  defstruct @enforce_keys

  @type t :: %__MODULE__{
          entry: String.t(),
          source: Source.t(),
          types: [Nx.Type.t()],
          results: [Value.spec()],
          attributes: keyword()
        }

  @doc """
  `nil` if the block runs its default body. So it does with vectorized tensors, whose memory holds more
  than their shapes say.
  """
  @spec new(struct(), term(), [Value.tensor()], Client.t()) :: t() | nil
  def new(%module{} = block, out, args, client) do
    results = Tree.leaves(out)

    with true <- Enum.all?(args ++ results, &(&1.vectorized_axes == [])),
         answer when answer != :skip <- CustomCall.call(block, out, args, client) do
      try do
        from_answer(answer, args, Enum.map(results, &Value.spec/1), client)
      rescue
        error in ArgumentError ->
          message = "in the Rexla.CustomCall of #{inspect(module)}: #{error.message}"
          reraise ArgumentError, message, __STACKTRACE__
      end
    else
      _ -> nil
    end
  end

  @doc "The operands in the types that the code takes."
  @spec operands(t(), [Value.t()]) :: [Value.t()]
  def operands(statement, args), do: Enum.zip_with(args, statement.types, &Value.convert/2)

  defp from_answer({:ok, %Spec{} = spec}, args, results, client) do
    {format, code} = code(spec, client.platform)
    if not is_binary(spec.entry), do: Options.refuse!(spec.entry, :entry, "a string")

    if spec.attributes != [],
      do: Options.refuse!(spec.attributes, :attributes, "[]: use :parameters")

    if not (is_list(spec.zeroed) and Enum.all?(spec.zeroed, &position?(&1, length(results)))),
      do: Options.refuse!(spec.zeroed, :zeroed, "a list of positions below #{length(results)}")

    {parameters, scratch} = parameters(spec.parameters, length(args), length(results))
    zeros = for {{:zeros, _}, at} <- Enum.with_index(scratch, length(results)), do: at
    results = results ++ for {_, bytes} <- scratch, do: {{:u, 8}, {bytes}}
    {code, source} = Source.read!(code)

    call = [entry: spec.entry, results: results, zeroed: spec.zeroed ++ zeros]

    %__MODULE__{
      entry: spec.entry,
      source: source,
      types: types(spec.operand_element_types, args),
      results: results,
      attributes: [{format, code}, {:parameters, parameters}] ++ call ++ shape(format, spec)
    }
  end

  defp from_answer(other, _args, _results, _client) do
    raise ArgumentError,
          "call/4 must return :skip or {:ok, %Rexla.CustomCall.Spec{}}, got: #{inspect(other)}"
  end

  defp code(spec, platform) do
    case for {format, runs_on} <- @platforms,
             code = Map.fetch!(spec, format),
             do: {format, code, runs_on} do
      [{format, code, ^platform}] ->
        {format, location(format, code)}

      [{format, _, other}] ->
        raise ArgumentError,
              "#{inspect(format)} is for the platform #{inspect(other)}, and the client's is " <>
                "#{inspect(platform)}. Match on the client's :platform, and return :skip for others"

      [] when spec.call_target_name != nil ->
        raise ArgumentError,
              "#{inspect(spec.call_target_name)} names a handler of XLA's, which Rexla cannot call. " <>
                "Give :entry with :ptx or :cubin for CUDA, or with :library for the host. " <>
                "Or return :skip to run the block's default body"

      _ ->
        raise ArgumentError, "give exactly one of :ptx, :cubin and :library"
    end
  end

  defp location(:library, path) when is_binary(path), do: {:file, path}
  defp location(:library, other), do: Options.refuse!(other, :library, "a path")
  defp location(_format, {:file, path} = file) when is_binary(path), do: file

  # Any PTX has whitespace, and a path seldom does.
  defp location(format, code) do
    if is_binary(code) and (format == :cubin or String.contains?(code, [" ", "\n"])),
      do: code,
      else: Options.refuse!(code, format, "the code itself or {:file, path}")
  end

  defp shape(:library, %Spec{grid: nil, block: nil, shared_bytes: 0}), do: []

  defp shape(:library, _spec),
    do: raise(ArgumentError, ":grid, :block and :shared_bytes are only for CUDA")

  defp shape(_format, %Spec{shared_bytes: bytes} = spec) do
    if not position?(bytes, 2 ** 32),
      do: Options.refuse!(bytes, :shared_bytes, "a number of bytes")

    [grid: extents(spec.grid, :grid), block: extents(spec.block, :block), shared_bytes: bytes]
  end

  defp extents(given, name) do
    extents = if is_tuple(given), do: Tuple.to_list(given), else: [given]

    if length(extents) in 1..3 and Enum.all?(extents, &(is_integer(&1) and &1 > 0)),
      do: extents,
      else: Options.refuse!(given, name, "a positive integer, or a tuple of up to three")
  end

  defp types(:default, args), do: Enum.map(args, & &1.type)

  defp types(types, args) when length(types) == length(args),
    do: Enum.map(types, &Nx.Type.normalize!/1)

  defp types(other, args),
    do: Options.refuse!(other, :operand_element_types, ":default or #{length(args)} types")

  # Each is the position of a buffer or the bytes of a value. Also gives those that are scratch memory.
  defp parameters(given, operands, results) when is_list(given) do
    {parameters, scratch} = Enum.map_reduce(given, [], &parameter(&1, &2, operands, results))
    whole? = List.keymember?(given, :operand, 0) or List.keymember?(given, :result, 0)
    leading = if whole?, do: [], else: Enum.to_list(0..(operands + results - 1))
    {leading ++ parameters, scratch}
  end

  defp parameters(other, _operands, _results), do: Options.refuse!(other, :parameters, "a list")

  defp parameter({:operand, at}, scratch, operands, _results) when at in 0..(operands - 1)//1,
    do: {at, scratch}

  defp parameter({:result, at}, scratch, operands, results) when at in 0..(results - 1)//1,
    do: {operands + at, scratch}

  defp parameter({kind, bytes} = given, scratch, operands, results)
       when kind in [:scratch, :zeros] and is_integer(bytes) and bytes >= 0 do
    if bytes == 0,
      do: {@null, scratch},
      else: {operands + results + length(scratch), scratch ++ [given]}
  end

  defp parameter({:bytes, bytes}, scratch, _operands, _results) when is_binary(bytes),
    do: {bytes, scratch}

  defp parameter({type, number}, scratch, _operands, _results)
       when type not in [:operand, :result, :scratch, :zeros, :bytes],
       do: {scalar(Nx.Type.normalize!(type), number), scratch}

  defp parameter(other, _scratch, operands, results) do
    raise ArgumentError,
          "#{inspect(other)} is not a parameter of a call with #{operands} operands and " <>
            "#{results} results. Rexla.CustomCall.Spec lists the forms, such as {:s32, 7}"
  end

  defp scalar(type, number) do
    valid? =
      if Nx.Type.integer?(type),
        do: is_integer(number) and Value.holds?(type, number),
        else: is_number(number) or number in [:nan, :infinity, :neg_infinity]

    if not valid?,
      do:
        raise(ArgumentError, "a parameter of type #{inspect(type)} cannot be #{inspect(number)}")

    Native.ok!(Native.scalar(type, Compat.constant(number, type)))
  end

  defp position?(at, count), do: is_integer(at) and at >= 0 and at < count
end
