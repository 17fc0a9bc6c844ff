defmodule Rexla.Callback do
  @moduledoc false
  # What a host call does: a hook or an `Nx.runtime_call`. It is kept in the jit cache, so it holds
  # templates and no expression.

  alias Rexla.{Backend, Buffer, Run, Template, Tree}

  @opaque t ::
            {:hook, term(), atom(), function() | nil}
            | {:runtime_call, term(), function(), term(), term()}

  @spec hook(term(), atom(), function() | nil) :: t()
  def hook(data, name, default), do: {:hook, Template.new(data), name, default}

  @spec runtime_call(term(), function(), term(), term()) :: t()
  def runtime_call(data, fun, opts, result),
    do: {:runtime_call, Template.new(data), fun, opts, result}

  @doc "`hooks` are the callbacks that the caller gave for this run."
  @spec invoke(t(), [Buffer.t()], map()) :: [Run.source()]
  def invoke({:hook, template, name, default}, buffers, hooks) do
    (hooks[name] || default).(Template.fill(template, buffers))
    []
  end

  def invoke({:runtime_call, template, fun, opts, expected}, buffers, _hooks) do
    result = fun.(Template.fill(template, buffers), opts)

    if not Nx.compatible?(expected, result) do
      raise ArgumentError,
            "expected the runtime_call function to match the given output template " <>
              "#{inspect(expected)}, got: #{inspect(result)}"
    end

    for leaf <- Tree.leaves(result), do: Backend.source(Nx.to_tensor(leaf))
  end
end
