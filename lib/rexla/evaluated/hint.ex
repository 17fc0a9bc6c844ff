defmodule Rexla.Evaluated.Hint do
  @moduledoc false
  # Says once that a long `defn` would be better compiled.
  #
  # Only the stack shows where one `defn` ends and the next begins, and reading it takes as long as a
  # small op. So a process counts down, and then watches its ops until it sees a result, which starts
  # a longer countdown, or until it has seen so many without one that the `defn` is long.

  require Logger
  alias Rexla.Evaluated.Caller
  require Caller

  # Guessed.
  @many_ops 100
  @first_pause 50
  @max_pause 3200

  @pause __MODULE__.Pause

  @doc "Notes that the evaluator runs an op."
  @spec count() :: :ok
  def count do
    case :erlang.get(__MODULE__) do
      :done -> :ok
      :undefined -> put(@first_pause)
      left when left > 0 -> put(left - 1)
      past -> watch(-past)
    end
  end

  @compile {:inline, put: 1}
  defp put(state) do
    :erlang.put(__MODULE__, state)
    :ok
  end

  defp watch(seen) do
    cond do
      seen == 0 and not wanted?() -> put(:done)
      Caller.purpose() == :result -> put(next_pause())
      seen < @many_ops -> put(-seen - 1)
      true -> log()
    end
  end

  defp next_pause do
    pause = min(2 * Process.get(@pause, @first_pause), @max_pause)
    Process.put(@pause, pause)
    pause
  end

  # With any compiler in the default options, someone has chosen the evaluator.
  defp wanted? do
    not :persistent_term.get(__MODULE__, false) and enabled?() and
      not Keyword.has_key?(Nx.Defn.default_options(), :compiler)
  end

  defp enabled? do
    enabled = Application.get_env(:rexla, :compiler_hint, true)
    Rexla.Options.choice!(enabled, :compiler_hint, [true, false])
  end

  defp log do
    Rexla.Lock.hold(__MODULE__, fn ->
      if wanted?() do
        :persistent_term.put(__MODULE__, true)

        Logger.info("""
        Rexla is running a long defn op by op, because no compiler is set. Compiling it is faster, \
        and mends Nx's wrong gradient of while. To compile every defn:

            config :nx, default_defn_options: [compiler: Rexla]

        In a script or a notebook, call Nx.Defn.global_default_options(compiler: Rexla). This is \
        logged once; config :rexla, compiler_hint: false turns it off\
        """)
      end
    end)

    put(:done)
  end
end
