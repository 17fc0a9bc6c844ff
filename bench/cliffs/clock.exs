defmodule Bench.Cliffs.Clock do
  @moduledoc """
  Sets a case's time on the CPU against the roofline bound: the cost of a call, and the longer of
  its bytes at the machine's bandwidth and its operations at the machine's peak.
  """

  alias Bench.Cliffs.{Case, Input}

  defstruct [:call, :bandwidth, :peak]

  @type t :: %__MODULE__{}

  # A scattered access takes the place of an operation on a whole vector of AVX-512.
  @lanes 16

  @seconds %{glance: 0.002, again: 0.04, probe: 0.3}

  @spec limits() :: Case.limits()
  def limits, do: %{elements: 2 ** 20, operations: 2 ** 27}

  @doc "Measures the machine, with Rexla's best kernels."
  @spec new() :: t()
  def new do
    probe = &best(prepare(&1, List.duplicate(Input.new(&2, {:f, 32}), &3)), @seconds.probe)
    negate = fn {x} -> Nx.negate(x) end

    %__MODULE__{
      call: probe.(negate, {}, 1),
      bandwidth: 2 * 4 * 2 ** 24 / probe.(negate, {2 ** 24}, 1),
      peak: 1024 ** 3 / probe.(fn {a, b} -> Nx.dot(a, b) end, {1024, 1024}, 2)
    }
  end

  @spec describe(t()) :: String.t()
  def describe(clock) do
    "#{Rexla.Client.fetch!(:host).description}: #{microseconds(clock.call)} a call, " <>
      "#{round(clock.bandwidth / 1.0e9)} GB/s, #{round(2 * clock.peak / 1.0e9)} GFLOP/s"
  end

  @doc "How many times its bound the case takes, and that in words."
  @spec measure(t(), Case.t(), :glance | :again) :: {float(), String.t()}
  def measure(clock, kase, care) do
    operations = kase.operations + @lanes * kase.scattered
    bound = clock.call + max(kase.bytes / clock.bandwidth, operations / clock.peak)
    seconds = best(prepare(Case.function(kase), Case.inputs(kase)), @seconds[care])
    {seconds / bound, "#{microseconds(seconds)} for a bound of #{microseconds(bound)}"}
  end

  @doc "Where the time goes."
  @spec explain(Case.t()) :: String.t()
  def explain(kase),
    do: to_string(Rexla.profile(Case.function(kase), [make(Case.inputs(kase))], client: :host))

  defp make(inputs), do: inputs |> Enum.with_index(&Input.make/2) |> List.to_tuple()

  defp prepare(function, inputs) do
    args = make(inputs)
    compiled = Rexla.compile(function, [args], client: :host)
    fn -> compiled.(args) end
  end

  # Whatever else the machine does only adds time, so the best call counts.
  defp best(call, seconds) do
    call.()
    deadline = System.monotonic_time(:nanosecond) + round(seconds * 1.0e9)
    best(call, deadline, :infinity) / 1.0e9
  end

  defp best(call, deadline, so_far) do
    start = System.monotonic_time(:nanosecond)
    call.()
    now = System.monotonic_time(:nanosecond)
    so_far = min(so_far, now - start)
    if now < deadline, do: best(call, deadline, so_far), else: so_far
  end

  defp microseconds(seconds), do: "#{:erlang.float_to_binary(seconds * 1.0e6, decimals: 1)} us"
end
