defmodule Rexla.Evaluated.Caller do
  @moduledoc false
  # What `Nx.Defn.Evaluator` wants the current op for. It does not tell a backend, but it evaluates
  # recursively, so the stack shows. A stack of another form is never read as an operand's, so the op
  # then runs at once.

  alias Nx.Defn.{Evaluator, Tree}

  @typedoc "`:control` is a loop's state, or the condition of a loop or a branch."
  @type purpose :: :operand | :control | :result | :unknown

  @doc "A macro, since the VM shows eight frames by default, and five of those must be Nx's."
  @spec purpose() :: Macro.t()
  defmacro purpose do
    quote do: unquote(__MODULE__).read(elem(Process.info(self(), :current_stacktrace), 1))
  end

  @spec read(Exception.stacktrace()) :: purpose()
  def read([{Evaluator, :eval, _, _} | callers]), do: read(callers, :nothing)
  def read([_ | callers]), do: read(callers)
  def read([]), do: :unknown

  # `through` is what lies between the frame and the op.
  defp read([{Tree, _, _, _} | _], through) when through != :container, do: :operand
  defp read([{Evaluator, :eval_apply, _, _} | _], :list), do: :operand
  defp read([{Evaluator, name, _, _} | _], _) when name in [:while, :cond_clause], do: :control
  defp read([{Evaluator, _, _, _} | _], _through), do: :result
  defp read([{Enum, _, _, _} | rest], through) when through != :container, do: read(rest, :list)
  defp read([_ | rest], _through), do: read(rest, :container)
  defp read([], :container), do: :result
  defp read([], _through), do: :unknown
end
