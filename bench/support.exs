Code.require_file("../examples/support.exs", __DIR__)

defmodule Bench do
  @moduledoc "What the benchmarks share."

  @doc "The microseconds of each of `count` calls of `fun`, with its work on `client` finished."
  @spec sample((-> term()), pos_integer(), Rexla.Client.t()) :: [non_neg_integer()]
  def sample(fun, count, client) do
    for _ <- 1..count do
      :erlang.garbage_collect()
      {time, :ok} = :timer.tc(fn -> fun.() && Rexla.Client.synchronize(client) end)
      time
    end
  end

  @doc "The middle of `times`."
  @spec median([number()]) :: number()
  def median(times), do: times |> Enum.sort() |> Enum.at(div(length(times), 2))

  @doc "Seeded random token ids, with no padding."
  @spec tokens(pos_integer(), pos_integer()) :: map()
  def tokens(batch, length) do
    :rand.seed(:exsss, 1)
    ids = for _ <- 1..batch, do: for(_ <- 1..length, do: 999 + :rand.uniform(29_000))
    tensor = &Nx.tensor(&1, type: :s32, backend: Nx.BinaryBackend)
    mask = List.duplicate(List.duplicate(1, length), batch)
    %{"input_ids" => tensor.(ids), "attention_mask" => tensor.(mask)}
  end
end
