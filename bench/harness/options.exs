defmodule Bench.Options do
  @moduledoc "The command line of the comparison. Wrong use ends the VM with status 2."

  defstruct [:suite, :threads, :against, :save, :deadline] ++
              [filters: [], seed: 1, tiny: false, headline: false, alone: false, avx2: false]

  @type t :: %__MODULE__{}

  @usage "usage: scripts/bench gpu | cpu | models | programs | training [FILTER...] " <>
           "[--tiny] [--seed N] [--threads N] [--avx2] [--headline] " <>
           "[--alone | --against FILE] [--save FILE]"

  @switches [tiny: :boolean, headline: :boolean, alone: :boolean, avx2: :boolean] ++
              [seed: :integer, threads: :integer, against: :string, save: :string]

  # Cards are rented by the minute. This leaves time to start, and to print the table, in eight.
  @gpu_seconds 450

  # The same for five minutes.
  @headline_seconds 280

  # Rows with no target, and the dozens of convolutions that make up two.
  @not_headline [:others, :conv_f32, :conv_bf16]

  @spec parse!([String.t()]) :: t()
  def parse!(argv) do
    case OptionParser.parse(argv, strict: @switches) do
      {switches, [suite | filters], []} when suite in ~w(gpu cpu models programs training) ->
        defaults = [suite: String.to_atom(suite), threads: System.schedulers_online()]
        options = struct!(__MODULE__, defaults ++ [filters: filters] ++ switches)
        if options.threads < 1, do: refuse("--threads must be at least 1")
        if options.headline and options.suite != :gpu, do: refuse("--headline is for gpu alone")
        if switches[:seed] && options.suite != :cpu, do: refuse("--seed is for cpu alone")
        check_files(options)
        %{options | deadline: deadline(options)}

      _ ->
        refuse(@usage)
    end
  end

  @doc "The rows whose names contain a filter, after the probes that their rates are judged by."
  @spec select!([Bench.Row.t()], t()) :: [Bench.Row.t()]
  def select!(rows, %{headline: true} = options),
    do: rows |> Enum.reject(&(&1.group in @not_headline)) |> select!(%{options | headline: false})

  def select!(rows, %{filters: []}), do: rows

  def select!(rows, %{filters: filters}) do
    named? = &String.contains?(&1.name, filters)
    units = for %{work: {unit, _}} = row <- rows, named?.(row), do: unit

    if not Enum.any?(rows, named?),
      do: refuse("no row matches. The rows are:\n" <> Enum.map_join(rows, "\n", & &1.name))

    Enum.filter(rows, &(named?.(&1) or (&1.group == :probe and elem(&1.work, 0) in units)))
  end

  @doc "The milliseconds until the run must end."
  @spec time_left(t()) :: timeout()
  def time_left(%{deadline: nil}), do: :infinity
  def time_left(%{deadline: deadline}), do: max(deadline - System.monotonic_time(:millisecond), 0)

  @spec refuse(String.t()) :: no_return()
  def refuse(message) do
    IO.puts(:stderr, message)
    System.halt(2)
  end

  defp check_files(%{save: nil}), do: :ok

  defp check_files(options) do
    if options.tiny or options.alone or options.against != nil,
      do: refuse("--save keeps the peers' times, so it excludes --tiny, --alone and --against")

    if not File.dir?(Path.dirname(options.save)),
      do: refuse("--save: there is no folder #{Path.dirname(options.save)}")
  end

  defp deadline(%{suite: :gpu, tiny: false} = options) do
    seconds = if options.headline, do: @headline_seconds, else: @gpu_seconds
    System.monotonic_time(:millisecond) + seconds * 1000
  end

  defp deadline(_options), do: nil
end
