defmodule Rexla.CustomCall.Check do
  @moduledoc """
  Checks custom kernels against the default bodies of their blocks.
  """

  alias Rexla.{Buffer, Callback, Options, Value}
  alias Rexla.CustomCall.{Comparison, Statement}
  alias Rexla.Jit.{Compiled, Settings, Wrapped}

  # As a float the first is a NaN, and the second is large.
  @poisons [0xFF, 0x5A]
  @guard_bytes 4096

  @doc """
  Runs `fun` on `args`, and checks each custom kernel in it on the operands that it gets there, in loops
  and branches too. Raises `Rexla.CustomCall.CheckError` at the first fault, and `ArgumentError` if no
  custom kernel has run.

  A kernel runs twice. Its results and its scratch memory are filled with a different byte each time,
  and have #{@guard_bytes} more such bytes on both sides. That finds a wrong value, an element that was
  never written, and a write just before or after a buffer. It does not find a stray read, a write into
  an operand, or a write further out, which may crash the VM.

  ## Options

  It takes those of `Rexla.jit/2`, with `precision: :highest` as the default. Integers must be equal.
  A float may differ by `atol + rtol * abs(expected)`:

    * `:rtol` - by default 1e-10 for `f64`, 1e-4 for `f32`, 4e-3 for `f16`, 3e-2 for `bf16` and 0.125
      for floats of 8 bits
    * `:atol` - by default `rtol` times the geometric mean of the expected magnitudes, zeros aside

  """
  @spec run!(function(), [term()], keyword()) :: :ok
  def run!(fun, args, opts \\ []) do
    {tolerances, opts} = Keyword.split(opts, [:rtol, :atol])

    for {name, value} <- tolerances,
        not (is_number(value) and value >= 0),
        do: Options.refuse!(value, name, "a number from 0 up")

    {fun, opts} = Wrapped.unjit(fun, opts)
    runs = :counters.new(1, [])
    own = [compiler: __MODULE__, probe: %{tolerances: tolerances, runs: runs}]

    Nx.Defn.jit_apply(
      fun,
      args,
      [precision: :highest] |> Keyword.merge(opts) |> Keyword.merge(own)
    )

    if :counters.get(runs, 1) == 0 do
      raise ArgumentError,
            "no custom kernel ran, so nothing was checked. Rexla.CustomCall.call/4 may have returned " <>
              ":skip for this client or these types, or the block's tensors are vectorized"
    end

    :ok
  end

  # Only Nx can turn arguments into what a compiler is given, so this module poses as one.
  @doc false
  @spec __jit__(term(), [term()], function(), [term()], keyword()) :: [term()]
  def __jit__(_key, vars, fun, [args], opts) do
    settings = Settings.new(opts)
    settings = update_in(settings.program, &[{:custom_calls, {:check, opts[:probe]}} | &1])
    [vars |> fun.() |> Compiled.new(vars, settings) |> Compiled.run(args, settings.hooks)]
  end

  # The attributes and result types of each guarded run of a statement.
  @doc false
  @spec runs(Statement.t()) :: [{keyword(), [Value.spec()]}]
  def runs(statement) do
    specs = for spec <- statement.results, do: {{:u, 8}, {Buffer.bytes(spec) + 2 * @guard_bytes}}

    for poison <- @poisons,
        do: {[guard: @guard_bytes, poison: poison] ++ statement.attributes, specs}
  end

  # It takes the results of each of `runs/1`, and then those of the default body.
  @doc false
  @spec callback(Statement.t(), map()) :: Callback.t()
  def callback(%Statement{entry: entry, results: results}, %{tolerances: tolerances, runs: runs}) do
    Callback.observer(fn buffers ->
      :counters.add(runs, 1, 1)
      {guarded, expected} = Enum.split(buffers, length(@poisons) * length(results))
      each = guarded |> Enum.chunk_every(length(results)) |> Enum.zip_with(& &1)

      # All guards come first, since a stray write may be the cause of a wrong value.
      each
      |> Enum.with_index(&inside_guards!(&1, %{entry: entry, name: name(&2, length(expected))}))
      |> Enum.zip_with(expected, fn {runs, site}, wanted ->
        Comparison.values!(runs, wanted, tolerances, site)
      end)
    end)
  end

  defp inside_guards!(buffers, site) do
    runs = Enum.zip_with(buffers, @poisons, &{Buffer.to_binary(&1), &2})
    {Enum.map(runs, &Comparison.inside_guards!(&1, @guard_bytes, site)), site}
  end

  defp name(at, results) when at < results, do: "result #{at}"
  defp name(at, results), do: "scratch buffer #{at - results}"
end
