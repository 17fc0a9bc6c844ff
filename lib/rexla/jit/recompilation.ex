defmodule Rexla.Jit.Recompilation do
  @moduledoc false
  # Warns, once, about a function that compiles again and again, and says what keeps changing.
  #
  # Each function has a counter on each device, which starts again when code is replaced. Only the
  # last few compilations before the warning are described and compared, and all of it lives in a
  # bounded table.

  require Logger
  alias Rexla.{Cache, CodeVersion, Lock, Options}
  alias Rexla.Jit.{Closure, Facts, Settings}

  @table :rexla_recompilations

  # Guessed.
  @default_limit 20
  @compared 4
  @max_shown 3

  @remedies %{
    argument: "Pad the arguments to a few fixed shapes, and give them one type and structure.",
    option: "Give it the same compiler options each time.",
    closure: "Pass a number or a tensor that changes as a tensor argument instead."
  }

  @doc """
  Counts a compilation. Only those with the same `group` count together, which is how compiling
  ahead of time for many shapes, as a serving does on purpose, is left out.
  """
  @spec note(term(), [term()], Settings.t(), term()) :: :ok
  def note(key, vars, settings, group) do
    with limit when is_integer(limit) <- limit() do
      function = {settings.client.ref, Closure.code(key), :erlang.phash2(group)}
      id = {CodeVersion.current(), function}
      facts = fn -> Facts.new(key, vars, settings) end

      # Under the lock, whoever reaches the limit finds the facts of those before.
      Lock.hold({__MODULE__, id}, fn -> count(key, id, limit, facts) end)
    end

    :ok
  end

  defp count(key, id, limit, facts) do
    counter = Cache.fetch(@table, entry(id, :count), fn -> :atomics.new(1, []) end)
    count = :atomics.add_get(counter, 1, 1)
    if count in compared(limit), do: Cache.fetch(@table, entry(id, count), facts)
    if count == limit, do: warn(key, id, limit)
  end

  defp entry({version, function}, part), do: Cache.traced(version, {function, part})

  defp compared(limit), do: (limit - @compared + 1)..limit//1

  defp limit do
    case Application.get_env(:rexla, :check_recompilation, @default_limit) do
      limit when limit == :infinity or (is_integer(limit) and limit >= 2) -> limit
      other -> Options.refuse!(other, :check_recompilation, "an integer from 2 up, or :infinity")
    end
  end

  defp warn(key, id, limit) do
    history =
      for n <- compared(limit), facts = Cache.get(@table, entry(id, n)), do: facts

    Logger.warning(
      "Rexla has compiled #{inspect(users_function(key))} #{limit} times#{cause(changes(history))} " <>
        "(config :rexla, check_recompilation: :infinity turns this warning off.)"
    )
  end

  # The subjects that changed most often, each with its last change.
  defp changes(history) do
    changes =
      for [before, next] <- Enum.chunk_every(history, 2, 1, :discard),
          {subject, {hash, text}} <- next,
          {old_hash, old_text} when old_hash != hash <- [before[subject]],
          do: {subject, old_text, text}

    groups = changes |> Enum.group_by(&elem(&1, 0)) |> Map.values()
    most = groups |> Enum.map(&length/1) |> Enum.max(fn -> 0 end)
    Enum.sort(for group <- groups, length(group) == most, do: List.last(group))
  end

  defp cause([]), do: ", because its closure or the structure of its arguments keeps changing."

  defp cause(changes) do
    {shown, others} = Enum.split(changes, @max_shown)
    more = if others == [], do: "", else: "; and #{length(others)} more"
    remedies = Enum.uniq(for {{kind, _, _}, _, _} <- shown, do: @remedies[kind])
    subjects = Enum.map_join(shown, "; ", &change/1)
    ". What keeps changing: #{subjects}#{more}. #{Enum.join(remedies, " ")}"
  end

  defp change({{_, name, _}, text, text}), do: "#{name} (#{text})"
  defp change({{_, name, _}, old, new}), do: "#{name} (from #{old} to #{new})"

  # Looks through the closures in which Nx wraps a function that is given options.
  defp users_function(fun) do
    with true <- is_function(fun) and Function.info(fun, :module) == {:module, Nx.Defn.Compiler},
         inner when inner != nil <- Enum.find(Closure.held(fun), &is_function/1) do
      users_function(inner)
    else
      _ -> fun
    end
  end
end
