defmodule Rexla.Profile do
  @moduledoc """
  Where the time of one call goes, as returned by `Rexla.profile/3`. Times are in microseconds.

    * `:client` - where it ran
    * `:time` - the whole call, until the device had finished
    * `:kernel_time` - the part of that in kernels, by the device's clock
    * `:kernels` - those that ran, the slowest first. Each has the fields of a kernel in
      `Rexla.Explanation`, its `:position` in that list, how often it was launched (`:runs`), the
      `:time` of all those launches, and its rates: `:gb_per_s` read and written, and `:gflop_per_s`
    * `:spans` - `{position, start, time}` for each of the first 100,000 launches, in order

  It prints as a table. `inspect` shows the slowest 20 kernels, and `to_string/1` all of them.
  Livebook also draws a timeline.
  """

  alias Rexla.Format

  @enforce_keys [:client, :time, :kernel_time, :kernels, :spans]
  defstruct @enforce_keys

  @typedoc "A `t:Rexla.Explanation.kernel/0` with its measurements."
  @type kernel :: %{
          :position => non_neg_integer(),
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
          spans: [{non_neg_integer(), float(), float()}]
        }

  @heading ["kernel", "time", "share", "runs", "GB/s", "GFLOP/s", "what"]
  @alignments [:right, :right, :right, :right, :right, :right, :left]
  @max_name_length 48

  @doc false
  @spec text(t(), non_neg_integer()) :: String.t()
  def text(profile, limit) do
    {shown, others} = Enum.split(profile.kernels, limit)
    launches = profile.kernels |> Enum.sum_by(& &1.runs) |> Format.plural("launch")

    summary =
      "#{Format.duration(profile.time)} on #{profile.client.description}, " <>
        "with #{Format.duration(profile.kernel_time)} in #{launches}"

    rows = Enum.map(shown, &row(&1, profile)) ++ rest(others, profile)
    table = if rows == [], do: [], else: Format.table([@heading | rows], @alignments)
    Enum.join([summary | table], "\n")
  end

  @doc false
  @spec name(kernel()) :: String.t()
  def name(%{skeleton: skeleton, ops: ops}) do
    name = "#{skeleton}: #{ops |> Enum.uniq() |> Enum.join(" ")}"

    if String.length(name) > @max_name_length,
      do: String.slice(name, 0, @max_name_length - 1) <> "…",
      else: String.trim_trailing(name, ": ")
  end

  defp row(kernel, profile) do
    rates = Enum.map([kernel.gb_per_s, kernel.gflop_per_s], &Format.rate/1)
    [kernel.position | times([kernel], profile)] ++ rates ++ [name(kernel)]
  end

  defp rest([], _profile), do: []

  defp rest(kernels, profile),
    do: [["" | times(kernels, profile)] ++ ["", "", "#{length(kernels)} more"]]

  defp times(kernels, %{kernel_time: whole}) do
    time = Enum.sum_by(kernels, & &1.time)
    share = if whole > 0, do: round(100 * time / whole), else: 0
    [Format.duration(time), "#{share}%", Enum.sum_by(kernels, & &1.runs)]
  end

  defimpl String.Chars do
    def to_string(profile), do: Rexla.Profile.text(profile, length(profile.kernels))
  end

  defimpl Inspect do
    def inspect(profile, _opts),
      do: Format.inspected(Rexla.Profile, Rexla.Profile.text(profile, 20))
  end
end
