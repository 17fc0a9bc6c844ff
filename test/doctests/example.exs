defmodule Rexla.Doctests.Example do
  @moduledoc false
  # Reads the `iex>` examples of an installed module, and evaluates them. An example ends at a blank
  # line, as one of ExUnit's doctests does, and is known by its function and its place there.

  @enforce_keys [:module, :function, :number, :steps]
  defstruct @enforce_keys

  @typedoc "A step is some code, and the text under it, which may be empty."
  @type t :: %__MODULE__{
          module: module(),
          function: String.t(),
          number: pos_integer(),
          steps: [{String.t(), String.t()}]
        }

  @typedoc "An exception counts as a value. The variables are those that the step was given."
  @type result :: %{value: term(), variables: keyword()}

  @spec all(module()) :: [t()]
  def all(module) do
    for {function, text} <- docs(module),
        {steps, number} <- text |> parse() |> Enum.with_index(1),
        do: %__MODULE__{module: module, function: function, number: number, steps: steps}
  end

  @spec docs(module()) :: [{String.t(), String.t()}]
  def docs(module) do
    {:docs_v1, _, _, _, overview, _, entries} = Code.fetch_docs(module)
    functions = for {{_, name, arity}, _, _, doc, _} <- entries, do: {"#{name}/#{arity}", doc}
    for {function, %{"en" => text}} <- [{"moduledoc", overview} | functions], do: {function, text}
  end

  @doc "The steps of each example in `text`."
  @spec parse(String.t()) :: [[{String.t(), String.t()}]]
  def parse(text) do
    for [block, indent] <- Regex.scan(~r/^( *)iex>.*(?:\n(?! *```) *\S.*)*/m, text) do
      block
      |> String.replace(~r/^#{indent}/m, "")
      |> String.split(~r/^iex>/m, trim: true)
      |> Enum.map(&step/1)
    end
  end

  @spec name(t()) :: String.t()
  def name(example), do: "#{inspect(example.module)} #{example.function} ##{example.number}"

  @doc "Evaluates each step, with these defaults for `Nx` and `Nx.Defn`."
  @spec run(t(), module(), module()) :: [result()]
  def run(%__MODULE__{steps: steps}, backend, compiler) do
    previous = Nx.Defn.default_options(compiler: compiler)

    try do
      Nx.with_default_backend(backend, fn ->
        steps |> Enum.map_reduce({[], Code.env_for_eval([])}, &evaluate/2) |> elem(0)
      end)
    after
      Nx.Defn.default_options(previous)
    end
  end

  defp step(text) do
    [first | rest] = String.split(text, "\n", trim: true)
    {more, expected} = Enum.split_while(rest, &String.starts_with?(&1, "...>"))
    code = [first | Enum.map(more, &String.replace_prefix(&1, "...>", ""))]
    {Enum.join(code, "\n"), Enum.join(expected, "\n")}
  end

  defp evaluate({code, expected}, {variables, env}) do
    quoted = Code.string_to_quoted!(code)

    # Deprecated functions have examples too, and their warnings are not Rexla's.
    {{value, next, env}, _warnings} =
      Code.with_diagnostics(fn -> Code.eval_quoted_with_env(quoted, variables, env) end)

    {%{value: value, variables: variables}, {next, env}}
  rescue
    error ->
      if not String.starts_with?(expected, "** ("), do: reraise(error, __STACKTRACE__)
      {%{value: error, variables: variables}, {variables, env}}
  end
end
