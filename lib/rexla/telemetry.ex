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

  alias Rexla.Executable

  # The core builds without any dependency.
  @compile {:no_warn_undefined, :telemetry}
  @available Code.ensure_loaded?(:telemetry)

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
