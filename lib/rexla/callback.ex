defmodule Rexla.Callback do
  @moduledoc false
  # What a host call does: a hook, an `Nx.runtime_call`, the lazy transfer of an argument, the report
  # of a check that failed, or a look at some buffers. It is kept in the jit cache, so it holds no
  # expression.

  alias Rexla.{Buffer, Freed, Placement, Run, Template, Tree}
  alias Rexla.Checks.Report

  @opaque t ::
            {:hook, term(), atom(), function() | nil}
            | {:runtime_call, term(), function(), term(), term()}
            | {:argument, non_neg_integer()}
            | {:check, Report.t()}
            | {:observer, ([Buffer.t()] -> term())}

  @typedoc "What one run was given: callbacks by name, and its arguments by position."
  @type call :: %{:hooks => map(), optional(:argument) => (non_neg_integer() -> Run.source())}

  @spec hook(term(), atom(), function() | nil) :: t()
  def hook(data, name, default), do: {:hook, Template.new(data), name, default}

  @spec runtime_call(term(), function(), term(), term()) :: t()
  def runtime_call(data, fun, opts, result),
    do: {:runtime_call, Template.new(data), fun, opts, result}

  @spec argument(non_neg_integer()) :: t()
  def argument(position), do: {:argument, position}

  @spec check(Report.t()) :: t()
  def check(report), do: {:check, report}

  @spec observer(([Buffer.t()] -> term())) :: t()
  def observer(fun), do: {:observer, fun}

  @spec invoke(t(), [Buffer.t()], call()) :: [Run.source()]
  def invoke({:argument, position}, [], call), do: [call.argument.(position)]

  def invoke({:check, report}, [position | shown], _call),
    do: Report.raise!(report, Report.position(position), shown)

  def invoke({:observer, fun}, buffers, _call) do
    fun.(buffers)
    []
  end

  def invoke({:hook, template, name, default}, buffers, call) do
    (call.hooks[name] || default).(Template.fill(template, buffers))
    []
  end

  def invoke({:runtime_call, template, fun, opts, expected}, buffers, _call) do
    result = fun.(Template.fill(template, buffers), opts)

    if not Nx.compatible?(expected, result) do
      raise ArgumentError,
            "expected the runtime_call function to match the given output template " <>
              "#{inspect(expected)}, got: #{inspect(result)}"
    end

    leaves = Tree.leaves(result)
    Freed.check!(for leaf <- leaves, do: {"a result of a runtime_call", leaf})
    for leaf <- leaves, do: Placement.source(Nx.to_tensor(leaf))
  end
end
