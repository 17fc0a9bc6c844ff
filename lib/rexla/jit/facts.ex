defmodule Rexla.Jit.Facts do
  @moduledoc false
  # Everything that can make a function compile again, as short texts that can be compared and
  # shown. They hold no part of the closure, and their number is bounded.

  alias Nx.Tensor, as: T
  alias Rexla.Jit.{Closure, Settings}
  alias Rexla.Value

  # Guessed.
  @max_facts 4096
  @max_depth 6
  @max_list_length 32

  @typedoc "What kind of thing it is, what to call it, and what tells it from its namesakes."
  @type subject :: {:argument | :option | :closure, String.t(), term()}

  @typedoc "For each subject, a hash of its value and the value in a few words."
  @type t :: %{subject() => {integer(), String.t()}}

  @spec new(term(), [term()], Settings.t()) :: t()
  def new(key, vars, settings) do
    options =
      for {name, value} <- [cache: settings.cache] ++ settings.program,
          do: {{:option, "the option #{inspect(name)}", nil}, value}

    arguments = Enum.with_index(vars, &argument(&1, "argument #{&2 + 1}"))

    Enum.concat([options, Enum.take(held(key, [], nil), div(@max_facts, 2)) | arguments])
    |> Enum.take(@max_facts)
    |> Map.new(fn {subject, value} -> {subject, {:erlang.phash2(value), text(value)}} end)
  end

  defp argument(%T{} = tensor, name) do
    {type, shape} = Value.spec(tensor)
    axes = Keyword.keys(tensor.vectorized_axes) ++ tensor.names

    [
      about(name, "shape", shape),
      about(name, "type", type)
      | if(Enum.any?(axes), do: [about(name, "axis names", axes)], else: [])
    ]
  end

  defp argument(tuple, name) when is_tuple(tuple) do
    elements = tuple |> Tuple.to_list() |> Enum.with_index(&argument(&1, "#{name}[#{&2}]"))
    Enum.concat([[about(name, "size", tuple_size(tuple))] | elements])
  end

  defp argument(map, name) when is_map(map) do
    fields = for {key, value} <- Map.to_list(map), do: argument(value, "#{name}[#{text(key)}]")
    Enum.concat([[about(name, "keys", Map.keys(map))] | fields])
  end

  # A field that a container keeps as it is.
  defp argument(value, name), do: [about(name, "value", value)]

  defp about(name, aspect, value), do: {{:argument, "the #{aspect} of #{name}", nil}, value}

  # Nx passes the arguments that are lists or functions inside a closure of its own.
  defp held(fun, path, _option) when is_function(fun) and length(path) < @max_depth,
    do: each_held(Closure.held(fun), path)

  defp held(list, path, option)
       when length(list) <= @max_list_length and length(path) < @max_depth do
    cond do
      Keyword.keyword?(list) -> Enum.flat_map(list, fn {k, v} -> held(v, [k | path], k) end)
      Enum.any?(list, &(is_function(&1) or is_list(&1))) -> each_held(list, path)
      true -> [value(list, path, option)]
    end
  end

  defp held(other, path, option), do: [value(other, path, option)]

  defp each_held(values, path),
    do: values |> Enum.with_index(&held(&1, [&2 | path], nil)) |> Enum.concat()

  defp value(value, path, nil), do: {{:closure, "a value that it closes over", path}, value}
  defp value(value, path, option), do: {{:closure, "the option #{inspect(option)}", path}, value}

  defp text(%T{} = tensor), do: "a #{Value.describe(tensor)} tensor"

  defp text(value) do
    value
    |> inspect(limit: 8, printable_limit: 60, charlists: :as_lists, structs: false)
    |> String.slice(0, 80)
  end
end
