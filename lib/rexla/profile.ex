defmodule Rexla.Profile do
  @moduledoc """
  Where the time of a call or a block goes, as returned by `Rexla.profile/3` and
  `Rexla.profile_block/2`. Times are in microseconds.

    * `:client` - where it ran, or the device with the most kernel time if there were several
    * `:time` - the whole call or block, until the devices had finished
    * `:kernel_time` - the time of all launches, by the devices' clocks. Where processes run at once
      it can exceed `:time`
    * `:kernels` - those that ran, the slowest first. Each has the fields of a kernel in
      `Rexla.Explanation`, its `:position` in that list, its `:client`, how often it was launched
      (`:runs`), the `:time` of all those launches, and its rates: `:gb_per_s` read and written, and
      `:gflop_per_s`. In a block, the positions of each program follow those of the one before
    * `:layers` - the `:runs` and `:time` of [Axon layers](profiling.md#layers), the slowest first.
      Layers that are fused into one launch are one entry, with all their `:names`
    * `:spans` - `{position, start, time}` for each of the first 100,000 launches, in order

  It prints as a table. `inspect` shows the slowest 20 kernels and layers, and `to_string/1` all of
  them. Livebook also draws a timeline. Other fields are private.
  """

  alias Rexla.Format

  @enforce_keys [:client, :time, :kernel_time, :kernels, :layers, :spans, :origins]
  defstruct @enforce_keys

  @typedoc "A `t:Rexla.Explanation.kernel/0` with its measurements."
  @type kernel :: %{
          :position => non_neg_integer(),
          :client => Rexla.Client.t(),
          :runs => pos_integer(),
          :time => float(),
          :gb_per_s => float(),
          :gflop_per_s => float(),
          optional(atom()) => term()
        }
  @type t :: %__MODULE__{
          client: Rexla.Client.t(),
          time: float(),
          kernel_time: float(),
          kernels: [kernel()],
          layers: [%{names: [String.t()], runs: pos_integer(), time: float()}],
          spans: [{non_neg_integer(), float(), float()}],
          origins: [%{layers: [String.t()], process: String.t()}]
        }

  @heading ["kernel", "time", "share", "runs", "GB/s", "GFLOP/s", "what"]
  @alignments [:right, :right, :right, :right, :right, :right, :left, :left]
  @max_name_length 48

  @doc false
  @spec text(t(), non_neg_integer()) :: String.t()
  def text(profile, limit) do
    launches = profile.kernels |> Enum.sum_by(& &1.runs) |> Format.plural("launch")
    clients = Enum.uniq([profile.client | Enum.map(profile.kernels, & &1.client)])

    summary =
      "#{Format.duration(profile.time)} on #{Enum.map_join(clients, " and ", & &1.description)}, " <>
        "with #{Format.duration(profile.kernel_time)} in #{launches}"

    tables = kernel_table(profile, limit, length(clients) > 1) ++ layer_table(profile, limit)
    Enum.join([summary | tables], "\n")
  end

  @doc false
  @spec name(kernel()) :: String.t()
  def name(%{skeleton: skeleton, ops: ops}) do
    name = "#{skeleton}: #{ops |> Enum.uniq() |> Enum.join(" ")}"

    if String.length(name) > @max_name_length,
      do: String.slice(name, 0, @max_name_length - 1) <> "…",
      else: String.trim_trailing(name, ": ")
  end

  defp kernel_table(%{kernels: []}, _limit, _devices?), do: []

  defp kernel_table(profile, limit, devices?) do
    {shown, others} = Enum.split(profile.kernels, limit)

    rows =
      for kernel <- shown do
        rates = Enum.map([kernel.gb_per_s, kernel.gflop_per_s], &Format.rate/1)

        name =
          if devices?, do: "#{Format.client(kernel.client)} #{name(kernel)}", else: name(kernel)

        [kernel.position | times([kernel], profile)] ++
          rates ++ [name, Format.layers(kernel.layers)]
      end

    rest = rest(others, &(["" | times(others, profile)] ++ ["", "", &1, ""]))
    heading = @heading ++ [if(profile.layers == [], do: "", else: "layers")]
    Format.table([heading | rows] ++ rest, @alignments)
  end

  defp layer_table(%{layers: []}, _limit), do: []

  defp layer_table(profile, limit) do
    {shown, others} = Enum.split(profile.layers, limit)
    rows = for layer <- shown, do: times([layer], profile) ++ [Format.layers(layer.names)]
    rows = [~w(time share runs layers) | rows] ++ rest(others, &(times(others, profile) ++ [&1]))
    ["" | Format.table(rows, [:right, :right, :right, :left])]
  end

  defp rest([], _row), do: []
  defp rest(others, row), do: [row.("#{length(others)} more")]

  defp times(kernels, %{kernel_time: whole}) do
    time = Enum.sum_by(kernels, & &1.time)
    share = if whole > 0, do: round(100 * time / whole), else: 0
    [Format.duration(time), "#{share}%", Enum.sum_by(kernels, & &1.runs)]
  end

  defimpl String.Chars do
    def to_string(profile),
      do: Rexla.Profile.text(profile, length(profile.kernels) + length(profile.layers))
  end

  defimpl Inspect do
    def inspect(profile, _opts),
      do: Format.inspected(Rexla.Profile, Rexla.Profile.text(profile, 20))
  end
end
