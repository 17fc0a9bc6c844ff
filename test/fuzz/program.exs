defmodule Rexla.Fuzz.Program do
  @moduledoc false
  # A random Nx program: a list of steps, each of which applies a function to earlier values and to
  # inputs of its own. The bodies of `while` and `cond` are programs on two values, with no inputs.

  import Nx.Defn
  alias Nx.Defn.Expr
  alias Rexla.Fuzz.{Draw, Numbers, Ops, Oracle}

  @typedoc """
  Among `args`, `{:value, id}` is an earlier result and a tensor is an input. The jitted program
  returns the steps that are `shown?`, and is free to fuse the others away.
  """
  @type step :: %{id: integer(), op: atom(), args: [term()], out: term(), shown?: boolean()}
  @type t :: [step()]

  @spec new(integer()) :: t()
  def new(seed) do
    :rand.seed(:exsss, seed)
    grow([input(0, Draw.tensor())], Enum.random(3..10), 0)
  end

  @spec input(integer(), Rexla.Value.tensor()) :: step()
  def input(id, tensor),
    do: %{id: id, op: :to_tensor, args: [tensor], out: Nx.to_template(tensor), shown?: false}

  @doc "Replaces each value and input among `args`."
  @spec map_operands(term(), (term() -> term())) :: term()
  def map_operands(args, fun) when is_list(args), do: Enum.map(args, &map_operands(&1, fun))
  def map_operands({:value, _} = value, fun), do: fun.(value)
  def map_operands(%Nx.Tensor{} = tensor, fun), do: fun.(tensor)
  def map_operands(other, _fun), do: other

  @spec inputs(t()) :: [Rexla.Value.tensor()]
  def inputs(steps), do: for(step <- steps, %Nx.Tensor{} = t <- List.flatten(step.args), do: t)

  @spec resolve([term()], map(), (term() -> term())) :: [term()]
  def resolve(args, values, input) do
    map_operands(args, fn
      {:value, id} -> Map.fetch!(values, id)
      tensor -> input.(tensor)
    end)
  end

  @doc "The value of every step. `input` gives what stands for an input."
  @spec run(t(), map(), (term() -> term())) :: map()
  def run(steps, values, input) do
    Enum.reduce(steps, values, fn step, values ->
      Map.put(values, step.id, call(step.op, resolve(step.args, values, input)))
    end)
  end

  @spec call(atom(), [term()]) :: Rexla.Value.tensor()
  def call(:while, [count, a, b, body]), do: repeat(count, a, b, body: body)
  def call(:cond, [flag, a, b, yes, no]), do: choose(flag, a, b, yes: yes, no: no)

  # Nx would merge a slice of this one with it, by adding their starts before they are clamped.
  def call(:slice, [%{data: %Expr{}} | _] = args),
    do: Nx.Defn.Kernel.stop_grad(apply(Nx, :slice, args))

  def call(op, args), do: apply(Ops.module(op), op, args)

  defnp repeat(count, a, b, opts) do
    {_, a, _} =
      while {left = Nx.as_type(count, :s32), a, b}, left > 0 do
        {left - 1, enter(opts[:body], a, b), b}
      end

    a
  end

  defnp choose(flag, a, b, opts) do
    if flag, do: enter(opts[:yes], a, b), else: enter(opts[:no], a, b)
  end

  deftransformp enter({:body, steps}, a, b),
    do: run(steps, %{0 => a, 1 => b}, & &1)[List.last(steps).id]

  ## Generating

  defp grow(steps, 0, _depth), do: steps

  defp grow(steps, count, depth) do
    # The templates carry their ids through `Ops.args/3`.
    pool = for step <- steps, do: Map.put(step.out, :id, step.id)
    a = Enum.random([List.last(pool), List.last(pool), Enum.random(pool)])

    case candidate(a, pool, depth) do
      nil -> grow(steps, count, depth)
      step -> grow(steps ++ [Map.put(step, :id, length(steps))], count - 1, depth)
    end
  end

  # A body's values cannot be read, so it has only steps whose bits are certain.
  defp candidate(a, pool, depth) do
    op = if depth < 2 and Draw.one_in(10), do: Enum.random([:while, :cond]), else: Ops.random()

    with args when args != nil <- args(op, a, pool, depth),
         %Nx.Tensor{} = out <- trace(op, args),
         step = %{op: op, args: map_operands(args, &reference/1), out: out},
         true <- Draw.small?(out) and Oracle.judges?(op, out.type),
         true <- depth == 0 or (inputs([step]) == [] and Oracle.certain?(op, out.type)) do
      Map.put(step, :shown?, Draw.one_in(3) or not Oracle.certain?(op, out.type))
    else
      _ -> nil
    end
  end

  defp args(:while, a, pool, depth) do
    count = if Draw.flag(), do: Enum.random(0..3), else: Draw.indices([], 0..3)
    b = Enum.random(pool)
    [count, a, b, body(a, b, depth)]
  end

  defp args(:cond, a, pool, depth) do
    flag = Draw.indices([], 0..1, Draw.vectorized())
    b = Enum.random(pool)
    flags = [flag | Enum.filter(pool, &(&1.shape == {} and Nx.Type.integer?(&1.type)))]
    [Enum.random(flags), a, b, body(a, b, depth), body(a, b, depth)]
  end

  defp args(op, a, pool, _depth) do
    Ops.args(op, a, pool)
  rescue
    ArgumentError -> nil
  end

  # Ends with the last value that has the shape of `a`, in the type of `a`.
  defp body(a, b, depth) do
    parameters = for {t, id} <- [{b, 1}, {a, 0}], do: input(id, Map.delete(t, :id))
    steps = grow(parameters, Enum.random(1..4), depth + 1)
    fits? = &(&1.out.shape == a.shape and &1.out.vectorized_axes == a.vectorized_axes)
    last = steps |> Enum.filter(fits?) |> List.last()
    cast = %{input(length(steps), Map.delete(a, :id)) | op: :as_type}
    {:body, prune(Enum.drop(steps, 2) ++ [%{cast | args: [{:value, last.id}, a.type]}])}
  end

  defp reference(%{id: id}), do: {:value, id}
  defp reference(input), do: input

  # The result's template, or `nil` if Nx refuses the arguments.
  defp trace(op, args) do
    parameter = &Expr.parameter(Nx.to_template(Map.delete(&1, :id)), :root, 0)
    fun = fn -> call(op, map_operands(args, parameter)) end
    Nx.to_template(Nx.Defn.debug_expr_apply(fun, []))
  rescue
    _ -> nil
  end

  ## Reporting

  @doc "Only the steps that the last one needs."
  @spec prune(t()) :: t()
  def prune(steps) do
    steps
    |> List.foldr({[], [List.last(steps).id]}, fn step, {kept, needed} ->
      uses = for {:value, id} <- List.flatten(step.args), do: id
      if step.id in needed, do: {[step | kept], uses ++ needed}, else: {kept, needed}
    end)
    |> elem(0)
  end

  @doc "The program in Elixir. A body's `v0` and `v1` are the two values that it is given."
  @spec format(t()) :: String.t()
  def format(steps) do
    Enum.map_join(steps, "\n", fn %{id: id, op: op, args: args} ->
      module = if op in [:while, :cond], do: "", else: "#{inspect(Ops.module(op))}."
      "v#{id} = #{module}#{op}(#{Enum.map_join(args, ", ", &source/1)})"
    end)
  end

  defp source({:value, id}), do: "v#{id}"

  defp source({:body, steps}),
    do: "fn v0, v1 ->\n  #{String.replace(format(steps), "\n", "\n  ")}\nend"

  defp source(list) when is_list(list) do
    if Keyword.keyword?(list),
      do: inspect(list, charlists: :as_lists),
      else: "[#{Enum.map_join(list, ", ", &source/1)}]"
  end

  defp source(%Nx.Tensor{vectorized_axes: [_ | _] = axes} = tensor),
    do: "Nx.vectorize(#{source(Nx.devectorize(tensor))}, #{inspect(axes)})"

  defp source(%Nx.Tensor{shape: shape, type: type} = tensor) do
    elements = source(Numbers.elements(tensor))
    "Nx.reshape(Nx.tensor(#{elements}, type: #{inspect(type)}), #{inspect(shape)})"
  end

  defp source(%Complex{re: re, im: im}), do: "Complex.new(#{inspect(re)}, #{inspect(im)})"
  defp source(other), do: inspect(other)
end
