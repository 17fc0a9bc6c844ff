defmodule Rexla.Notebook do
  @moduledoc false
  # Evaluates a notebook's Elixir cells as Livebook does, but for two things. Its `Mix.install` only
  # says what must be there already and how to configure it, and models come from `REXLA_MODELS`.

  import ExUnit.Assertions
  import ExUnit.CaptureIO

  @compile {:no_warn_undefined, Kino.Render}

  @folder Path.expand("../../notebooks", __DIR__)

  def names, do: for(file <- File.ls!(@folder), do: Path.basename(file, ".livemd"))

  @doc "The code of each cell, the setup first, with the line at which it starts."
  def sources(name) do
    text = File.read!(path(name))

    for [{at, size}] <-
          Regex.scan(~r/^```elixir\n(.*?)^```$/ms, text, return: :index, capture: :all_but_first),
        do: {binary_part(text, at, size), length(String.split(binary_part(text, 0, at), "\n"))}
  end

  @doc "The arguments of the notebook's `Mix.install`."
  def setup(name) do
    [{{:., _, [{:__aliases__, _, [:Mix]}, :install]}, _, args} | _] = cells(name)
    {[deps, opts], _} = Code.eval_quoted(args, [], file: path(name))
    {deps, opts}
  end

  @doc "Why the notebook cannot run here, or `false`."
  def obstacle(name),
    do: if(File.dir?(@folder), do: lacking(name), else: "it is not in the bundle")

  defp lacking(name) do
    libraries = for {app, _} <- elem(setup(name), 0), not is_list(:code.lib_dir(app)), do: app
    models = for {:hf, model} <- Macro.prewalker(cells(name)), not on_disk?(model), do: model

    cond do
      libraries != [] -> "it needs #{Enum.join(libraries, ", ")}"
      models != [] -> "REXLA_MODELS lacks #{Enum.join(models, ", ")}"
      true -> false
    end
  end

  @doc "Evaluates and renders each cell, of which none may warn. Returns the variables."
  def evaluate(name) do
    {deps, opts} = setup(name)
    {:ok, _} = Application.ensure_all_started(Keyword.keys(deps))

    for {app, settings} <- opts[:config],
        {key, value} <- settings,
        do: Rexla.Case.configure(app, key, value)

    start = {[], Code.env_for_eval(file: path(name))}

    {{binding, _env}, _printed} =
      with_io(fn -> name |> cells() |> tl() |> Enum.reduce(start, &cell/2) end)

    Map.new(binding)
  end

  defp cell(code, {binding, env}) do
    code = Macro.prewalk(code, &with({:hf, model} <- &1, do: {:local, folder(model)}))

    assert {{value, binding, env}, []} =
             Code.with_diagnostics(fn -> Code.eval_quoted_with_env(code, binding, env) end)

    Kino.Render.to_livebook(value)
    {binding, env}
  end

  defp cells(name) do
    for {source, line} <- sources(name),
        do: Code.string_to_quoted!(source, file: path(name), line: line)
  end

  defp path(name), do: Path.join(@folder, name <> ".livemd")
  defp folder(model), do: Path.join(System.fetch_env!("REXLA_MODELS"), model)
  defp on_disk?(model), do: System.get_env("REXLA_MODELS") != nil and File.dir?(folder(model))
end
