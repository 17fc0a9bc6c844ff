defmodule Rexla.ControlWord do
  @moduledoc false
  # The VM's trace control word, as a way to learn of calls that announce nothing. A trace pattern
  # changes the word before the traced function runs, and any process can read it in nanoseconds.
  #
  # The low bits are a counter for `Rexla.CodeVersion`, and the top bit is a flag for `Rexla.Hooks`.

  import Bitwise

  @flag 1 <<< 31

  @spec read() :: non_neg_integer()
  def read, do: :erlang.system_info(:trace_control_word)

  @spec flag?() :: boolean()
  def flag?, do: :erlang.system_info(:trace_control_word) >= @flag

  @spec count() :: :ok
  def count, do: update(& &1)

  @spec put_flag(boolean()) :: :ok
  def put_flag(true), do: update(&(&1 ||| @flag))
  def put_flag(false), do: update(&(&1 &&& @flag - 1))

  @doc "Makes each call of `functions` count. This lasts while the result is kept."
  @spec count_calls([mfa()]) :: term()
  def count_calls(functions), do: trace(functions, {:+, {:get_tcw}, 1})

  @doc "As `count_calls/1`, and each call raises the flag too."
  @spec flag_calls([mfa()]) :: term()
  def flag_calls(functions), do: trace(functions, {:bor, {:+, {:get_tcw}, 1}, @flag})

  # The word has no compare-and-swap. If this overwrote a traced call's change, it puts that back.
  defp update(change) do
    seen = read()

    case :erlang.system_flag(:trace_control_word, change.(seen + 1)) do
      ^seen -> :ok
      newer -> update(&(max(&1 &&& @flag - 1, newer + 1) ||| (&1 &&& @flag)))
    end
  end

  defp pattern(word), do: [{:_, [], [{:set_tcw, word}, {:message, false}]}]

  # A session, from OTP 27 on, is safe from debuggers that clear all trace patterns.
  if Code.ensure_loaded?(:trace) do
    defp trace(functions, word) do
      session = :trace.session_create(:rexla, self(), [])
      for mfa <- functions, do: 1 = :trace.function(session, mfa, pattern(word), [:meta])
      session
    end
  else
    defp trace(functions, word) do
      for mfa <- functions, do: 1 = :erlang.trace_pattern(mfa, pattern(word), [:meta])
    end
  end
end
