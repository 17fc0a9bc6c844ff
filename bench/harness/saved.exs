defmodule Bench.Saved do
  @moduledoc """
  The peers' times and digests from an earlier run. A row is found by all that describes its work, so
  one that has changed since has no saved figures.
  """

  alias Bench.{Options, Row, Side}

  @version 1

  @spec read!(Options.t()) :: map() | nil
  def read!(%{against: nil}), do: nil

  def read!(%{against: path} = options) do
    settings = settings(options)

    with {:ok, text} <- File.read(path),
         {:ok, %{"version" => @version, "settings" => ^settings} = saved} <- JSON.decode(text) do
      saved
    else
      {:error, reason} when is_atom(reason) ->
        Options.refuse("cannot read #{path}: #{:file.format_error(reason)}")

      {:ok, %{"version" => @version, "settings" => other}} ->
        Options.refuse("#{path} is from a run with #{other}, and this one has #{settings}")

      _ ->
        Options.refuse("#{path} was not written by this version's --save")
    end
  end

  @doc "The saved figures of each peer for `row`."
  @spec figures(map() | nil, Row.t()) :: %{atom() => map()}
  def figures(saved, row) do
    for name <- Side.peers(), found = saved["rows"][key(row)]["#{name}"], into: %{} do
      {name,
       %{first: found["first"], warm: found["warm"], peak: found["peak"], digest: found["digest"]}}
    end
  end

  @spec write!([Bench.Measure.result()], Options.t()) :: :ok
  def write!(_results, %{save: nil}), do: :ok

  def write!(results, options) do
    rows = Map.new(results, &{key(&1.row), Map.take(&1.figures, Side.peers())})
    date = DateTime.utc_now(:second)
    saved = %{version: @version, settings: settings(options), date: date, rows: rows}
    File.write!(options.save, JSON.encode!(saved))
  end

  defp key(row), do: "#{row.name} #{:erlang.phash2(Row.request(row))}"

  defp settings(options) do
    seed = if options.suite == :cpu, do: " --seed #{options.seed}"
    "#{options.suite}#{seed} --threads #{options.threads}#{if options.avx2, do: " --avx2"}"
  end
end
