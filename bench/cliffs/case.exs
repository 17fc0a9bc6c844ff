defmodule Bench.Cliffs.Case do
  @moduledoc """
  One to three steps, or their gradient, with the useful work that they do. A seed and a number
  decide a case, whatever the machine.
  """

  alias Bench.Cliffs.{Draw, Input, Steps}

  defstruct [
    :number,
    :first,
    :result,
    :cotangent,
    steps: [],
    operations: 0,
    scattered: 0,
    bytes: 0
  ]

  @type t :: %__MODULE__{}
  @type limits :: %{elements: pos_integer(), operations: pos_integer()}

  # How often a step is drawn again because Nx refuses it for this type or shape.
  @tries 8

  @spec draw(integer(), pos_integer(), limits()) :: t()
  def draw(seed, number, limits) do
    # The parts of a tuple are mixed so weakly that nearby seeds would give the same cases.
    :rand.seed(:exsss, seed * 2 ** 32 + number)
    %{until_drawn(limits) | number: number}
  end

  @doc "The operands of `function/1`."
  @spec inputs(t()) :: [Input.t()]
  def inputs(kase), do: [kase.first | operands(kase.steps)] ++ List.wrap(kase.cotangent)

  @doc "A function of a tuple of the inputs."
  @spec function(t()) :: (tuple() -> Nx.Container.t())
  def function(%{cotangent: nil, steps: steps}), do: &forward(steps, Tuple.to_list(&1))

  def function(%{steps: steps}) do
    fn inputs ->
      {inputs, [cotangent]} = inputs |> Tuple.to_list() |> Enum.split(-1)
      floats = for {x, i} <- Enum.with_index(inputs), real?(x), into: %{}, do: {i, x}

      Nx.Defn.grad(floats, fn floats ->
        inputs = Enum.with_index(inputs, &Map.get(floats, &2, &1))
        Nx.sum(Nx.multiply(forward(steps, inputs), cotangent))
      end)
    end
  end

  @doc "The names of its ops."
  @spec kind(t()) :: String.t()
  def kind(kase) do
    ops = for %{call: {module, op, _}} <- kase.steps, module != Kernel, do: op
    gradient(kase) <> Enum.join(ops, ", ")
  end

  @spec text(t()) :: String.t()
  def text(kase) do
    calls =
      for %{call: {module, op, args}} <- kase.steps,
          do: "#{inspect(module)}.#{op}(#{Enum.map_join(args, ", ", &argument/1)})"

    "#{gradient(kase)}x = #{Input.text(kase.first)}; #{Enum.join(calls, "; ")}"
  end

  defp until_drawn(limits) do
    kind = Steps.kind(true)
    first = Steps.operand(kind, Draw.size(limits.elements))
    later = for _ <- 2..Draw.weighted([{1, 6}, {2, 3}, {3, 1}])//1, do: Steps.kind(false)
    start = %__MODULE__{first: first, result: Input.template(first)}
    kase = Enum.reduce([kind | later], start, &(&2 && extend(single(&2), &1, limits, @tries)))
    kase = kase && finish(kase, Draw.chance(0.4))
    if kase && kase.operations <= limits.operations, do: kase, else: until_drawn(limits)
  end

  defp extend(_kase, _kind, _limits, 0), do: nil

  defp extend(%{result: x} = kase, kind, limits, tries) do
    with %{} = step <- Steps.draw(kind, x),
         templates = [x | Enum.map(operands([step]), &Input.template/1)],
         {:ok, result} <- trace(&forward([step], Tuple.to_list(&1)), templates),
         true <- total(result, &Nx.size/1) > 0,
         true <- total([result | templates], &Nx.size/1) <= 4 * limits.elements do
      add(kase, step, result)
    else
      _ -> extend(kase, kind, limits, tries - 1)
    end
  end

  defp add(%{result: x} = kase, %{call: {_, _, args}} = step, result) do
    operations =
      Map.get(step, :per_input, 0) * Nx.size(x) +
        Map.get(step, :per_output, 0) * total(result, &Nx.size/1)

    # Intermediate values could stay in registers, so only operands count.
    first =
      cond do
        kase.steps != [] or :x not in List.flatten(args) -> 0
        step[:selects] -> min(Nx.byte_size(x), Nx.byte_size(result))
        true -> Nx.byte_size(x)
      end

    %{
      kase
      | steps: kase.steps ++ [step],
        result: result,
        operations: kase.operations + operations * Enum.max(map([x, result], &lanes(&1.type))),
        scattered: kase.scattered + Map.get(step, :scattered, 0),
        bytes:
          kase.bytes + first + Enum.sum_by(operands([step]), &Nx.byte_size(Input.template(&1)))
    }
  end

  # The operations on `f32` lanes that one on the type takes. Narrow types are computed in 32 bits.
  defp lanes({:c, bits}), do: div(bits, 16)
  defp lanes({_, bits}), do: max(div(bits, 32), 1)

  defp single(%{result: results} = kase) when is_tuple(results) do
    place = Enum.random(0..(tuple_size(results) - 1))
    step = %{call: {Kernel, :elem, [:x, place]}}
    %{kase | steps: kase.steps ++ [step], result: elem(results, place)}
  end

  defp single(kase), do: kase

  defp finish(kase, false), do: %{kase | bytes: kase.bytes + total(kase.result, &Nx.byte_size/1)}

  # Reverse mode costs up to three times the function. What has no gradient is run without.
  defp finish(plain, true) do
    %{result: result} = kase = finish(single(plain), false)
    kase = %{kase | cotangent: Input.new(result.shape, result.type)}

    with true <- real?(kase.first) and real?(result),
         {:ok, gradients} <- trace(function(kase), Enum.map(inputs(kase), &Input.template/1)) do
      bytes = kase.bytes + total(gradients, &Nx.byte_size/1)
      %{kase | bytes: bytes, operations: 3 * kase.operations, scattered: 3 * kase.scattered}
    else
      _ -> finish(plain, false)
    end
  end

  # Only Nx runs here, so an exception is its refusal and no fault of Rexla's.
  defp trace(function, templates) do
    {:ok, Nx.to_template(Nx.Defn.debug_expr_apply(function, [List.to_tuple(templates)]))}
  rescue
    _refusal -> :refused
  end

  defp forward(steps, [first | inputs]) do
    {result, []} =
      Enum.reduce(steps, {first, inputs}, fn %{call: {module, op, args}}, {x, inputs} ->
        {args, inputs} = fill(args, x, inputs)
        {apply(module, op, args), inputs}
      end)

    result
  end

  defp fill(:x, x, inputs), do: {x, inputs}
  defp fill(%Input{}, _x, [input | inputs]), do: {input, inputs}

  defp fill(list, x, inputs) when is_list(list),
    do: Enum.map_reduce(list, inputs, &fill(&1, x, &2))

  defp fill(other, _x, inputs), do: {other, inputs}

  defp operands(steps),
    do: for(%{call: {_, _, args}} <- steps, %Input{} = input <- List.flatten(args), do: input)

  defp map(containers, fun),
    do: containers |> List.wrap() |> Nx.Defn.Composite.flatten_list() |> Enum.map(fun)

  defp total(containers, fun), do: Enum.sum(map(containers, fun))
  defp real?(%{type: {kind, _}}), do: kind in [:f, :bf]
  defp gradient(kase), do: if(kase.cotangent, do: "gradient of ", else: "")

  defp argument(:x), do: "x"
  defp argument(%Input{} = input), do: Input.text(input)

  defp argument({key, value}) when key not in ~w(f bf s u c)a and is_atom(key),
    do: "#{key}: #{argument(value)}"

  defp argument(list) when is_list(list), do: "[#{Enum.map_join(list, ", ", &argument/1)}]"
  defp argument(other), do: inspect(other)
end
