defmodule Bench.Cliffs.Counters do
  @moduledoc """
  Sets the simulator's counts for a case against bounds on its launches, instructions and traffic.
  The worst of the three counts. Nothing is timed.
  """

  alias Bench.Cliffs.{Case, Input}

  defstruct [:client, :file]

  @type t :: %__MODULE__{}

  # Derived from an H100's specification: its threads can issue 30 trillion instructions a second,
  # and its memory moves 3.35 TB. So this many instructions hide behind each byte, and the reverse.
  @instructions_per_byte 9

  @sector_bytes 32
  @warp 32

  # What even the smallest op may take. Guessed.
  @least_instructions 256
  @least_bytes 1024

  @spec limits() :: Case.limits()
  def limits, do: %{elements: 2 ** 14, operations: 2 ** 19}

  @spec new() :: t()
  def new do
    file = Path.join(System.fetch_env!("REXLA_SIM_CONTROL"), "counters")
    %__MODULE__{client: Rexla.Client.fetch!(:cuda), file: file}
  end

  @spec describe(t()) :: String.t()
  def describe(counters), do: "#{counters.client.description}, simulated: counts, not times"

  @doc "How many times its bound the case's worst count is, and that in words."
  @spec measure(t(), Case.t(), :glance | :again) :: {float(), String.t()}
  def measure(counters, kase, _care) do
    move = &Nx.backend_copy(Input.make(&1, &2), {Rexla.Backend, client: :cuda})
    args = kase |> Case.inputs() |> Enum.with_index(move) |> List.to_tuple()
    compiled = Rexla.compile(Case.function(kase), [args], client: :cuda)
    before = read(counters)
    compiled.(args)
    counts = Map.merge(read(counters), before, fn _, now, before -> now - before end)

    kase
    |> bounds()
    |> Enum.map(fn {what, bound} ->
      {counts[what] / bound, "#{counts[what]} #{what} for a bound of #{round(bound)}"}
    end)
    |> Enum.max()
  end

  @doc "The kernels."
  @spec explain(Case.t()) :: String.t()
  def explain(kase) do
    templates = kase |> Case.inputs() |> Enum.map(&Input.template/1) |> List.to_tuple()
    to_string(Rexla.explain(Case.function(kase), [templates], client: :cuda))
  end

  defp bounds(kase) do
    ops = length(kase.steps) * if(kase.cotangent, do: 3, else: 1)

    bytes =
      max(kase.bytes + @sector_bytes * kase.scattered, kase.operations / @instructions_per_byte)

    [
      launches: ops,
      instructions: ops * @least_instructions + bytes * @instructions_per_byte / @warp,
      bytes: ops * @least_bytes + bytes
    ]
  end

  defp read(counters) do
    Rexla.Client.synchronize(counters.client)
    lines = Regex.scan(~r/^(\S+) (\d+)$/m, File.read!(counters.file))
    all = Map.new(lines, fn [_, name, count] -> {name, String.to_integer(count)} end)
    count = &Map.get(all, &1, 0)

    %{
      launches: count.("kernels_run"),
      instructions: count.("traffic.instructions"),
      bytes:
        @sector_bytes * (count.("traffic.l2_sectors_read") + count.("traffic.l2_sectors_written"))
    }
  end
end
