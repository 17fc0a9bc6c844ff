defmodule Rexla.Telemetry do
  @moduledoc """
  The `:telemetry` events of Rexla.

  ## Runs

  Each run of a compiled function or an eager op is a span, in the calling process:

    * `[:rexla, :run, :start]`, with `:system_time` and `:monotonic_time`
    * `[:rexla, :run, :stop]`, with `:duration` in native units
    * `[:rexla, :run, :exception]`, with `:duration`, and `:kind`, `:reason` and `:stacktrace` in
      the metadata

  The metadata has the `:client`'s name, its `:platform` and `:device_id`, and the `{type, shape}` of
  each of the `:inputs` and `:outputs`. On a GPU a run may stop as soon as its work is queued. A
  process that is killed emits no end to its span.

  With no handler attached to these events, a run neither emits them nor reads the clock.

  ## Compilations

  `[:rexla, :compilation]` has `:eval_time` (tracing), `:compile_time` and `:total_time`, in
  microseconds. The metadata's `:key` is the function, or the name of an eager op.
  """

  alias Rexla.{Cache, Device, Executable, Native}

  # The core builds without any dependency.
  @compile {:no_warn_undefined, :telemetry}
  @dialyzer {:no_unknown, measure: 0, attached?: 0}
  @available Code.ensure_loaded?(:telemetry)

  @cache_names %{rexla_eager: :eager, rexla_jit: :functions}

  @doc """
  Emits the state of memory, the caches and long runs. It is meant for `:telemetry_poller`:

      {:telemetry_poller, measurements: [{Rexla.Telemetry, :measure, []}], period: 10_000}

  | event | measurements | metadata |
  | --- | --- | --- |
  | `[:rexla, :memory]`, for each open device | `:allocated`, `:peak`, `:reserved` and `:largest_free_block`, in bytes | `:platform`, `:device_id` |
  | `[:rexla, :cache]` | `:entries`, `:bytes` | `:cache`, which is `:eager`, `:functions`, or for each open device `:executables` with its `:platform` and `:device_id` |
  | `[:rexla, :long_runs]` | `:running` and `:waiting` for a core, on the host | |

  It opens no device and waits for none. While the application is stopped it emits nothing.
  """
  @spec measure() :: :ok
  def measure do
    if Rexla.Application.running?() do
      for {name, measurements, metadata} <- [long_runs() | caches()] ++ devices(),
          do: :telemetry.execute([:rexla, name], measurements, metadata)
    end

    :ok
  end

  defp long_runs do
    {running, waiting} = Native.ok!(Native.long_runs())
    {:long_runs, %{running: running, waiting: waiting}, %{}}
  end

  defp caches do
    for {table, entries, bytes} <- Cache.sizes(), name = @cache_names[table] do
      {:cache, %{entries: entries, bytes: bytes}, %{cache: name}}
    end
  end

  defp devices do
    for platform <- [:host, :cuda],
        {id, ref} <- Device.opened(platform),
        event <- device(ref, %{platform: platform, device_id: id}),
        do: event
  end

  defp device(ref, metadata) do
    statistics = Device.statistics(ref)
    {entries, bytes} = Native.ok!(Native.client_cache_size(ref))

    memory = %{
      allocated: statistics.in_use,
      peak: statistics.peak_in_use,
      reserved: statistics.reserved,
      largest_free_block: statistics.largest_free_block
    }

    [
      {:memory, memory, metadata},
      {:cache, %{entries: entries, bytes: bytes}, Map.put(metadata, :cache, :executables)}
    ]
  end

  @doc false
  @spec available?() :: boolean()
  def available?, do: Code.ensure_loaded?(:telemetry)

  @doc false
  @spec attached?() :: boolean()
  def attached? do
    function_exported?(:telemetry, :list_handlers, 1) and
      :telemetry.list_handlers([:rexla, :run]) != []
  rescue
    # Its application has not started.
    ArgumentError -> false
  end

  @doc false
  @spec span(Executable.t(), (-> result)) :: result when result: term()
  if @available do
    def span(%{client: client} = executable, run) do
      metadata = %{
        client: client.name,
        platform: client.platform,
        device_id: client.device_id,
        inputs: executable.inputs,
        outputs: executable.outputs
      }

      :telemetry.span([:rexla, :run], metadata, fn -> {run.(), metadata} end)
    end
  else
    def span(_executable, run), do: run.()
  end
end
