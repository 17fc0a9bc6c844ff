# Rexla's side of the comparison: elixir rexla.exs CLIENT. peer.py is the same for the peers.

Code.require_file("tensors.exs", __DIR__)

defmodule Bench.Worker do
  @moduledoc "Answers the requests of `Bench.Side` until its input ends."

  alias Bench.Tensors

  @spec serve(String.t()) :: :ok
  def serve(name) do
    client = respond(fn -> {nil, open(String.to_atom(name))} end)

    for line <- IO.stream(), reduce: [] do
      calls ->
        [verb, arguments] = line |> JSON.decode!() |> atom_keys()
        respond(fn -> answer(verb, arguments, calls, client) end)
    end

    :ok
  end

  defp open(name) do
    {:ok, _} = Application.ensure_all_started(:rexla)
    Application.put_env(:rexla, :check_recompilation, :infinity)
    Nx.global_default_backend({Rexla.Backend, client: name})
    Nx.Defn.global_default_options(compiler: Rexla, client: name)
    Rexla.Client.fetch!(name)
  end

  defp respond(fun) do
    {reply, state} = fun.()
    settle(50)
    IO.puts(["\n@ok ", JSON.encode!(reply)])
    state
  rescue
    error -> IO.puts(["\n@error ", JSON.encode!(Exception.message(error))])
  end

  defp answer("describe", _arguments, calls, client) do
    simulated? = System.get_env("REXLA_SIM_PROFILE") != nil
    text = "#{Application.spec(:rexla, :vsn)} on #{client.description}"
    {%{text: text, simulated: client.platform == :cuda and simulated?}, calls}
  end

  defp answer("prepare", row, _calls, client) do
    sets = for _ <- 1..row.copies, do: Tensors.make(row.inputs)
    {fun, checked} = function(row, client)
    calls = for inputs <- sets, do: fn -> fun.(inputs) end
    {first, result} = timed(hd(calls), client)
    result = if checked, do: checked.(hd(sets)), else: result
    {%{first: first, digest: Tensors.digest(result)}, calls}
  end

  defp answer("time", %{calls: n, count: count}, calls, client) do
    run = fn -> repeat(n, calls, calls) end
    {for(_ <- 1..count, do: elem(timed(run, client), 0) / n), calls}
  end

  defp answer("peak", _arguments, [call | _] = calls, client) do
    Rexla.Sweeper.collect(:everyone)
    Rexla.Client.reset_peak_memory(client)
    before = Rexla.Client.get_memory_statistics(client).allocated
    timed(call, client)
    {Rexla.Client.get_memory_statistics(client).peak - before, calls}
  end

  defp function(%{mode: "model"} = row, _client) do
    Code.require_file("../workloads/models.exs", __DIR__)
    apply(Bench.Workloads.Models, String.to_atom(row.workload), [row.options])
  end

  defp function(row, client) do
    {name, opts} = {String.to_atom(row.workload), Map.to_list(row.options)}
    arity = if opts == [], do: 1, else: 2
    module = Enum.find(workloads(row.mode), &function_exported?(&1, name, arity))
    captured = Function.capture(module, name, arity)
    fun = if opts == [], do: captured, else: &captured.(&1, opts)
    settings = [client: client.name, precision: String.to_atom(row.precision)]
    {if(row.mode == "eager", do: fun, else: Rexla.jit(fun, settings)), nil}
  end

  defp workloads("program"),
    do: load("programs", ~w(Simulations Algorithms Solvers Learning Scholar))

  defp workloads(_mode), do: load(".", ~w(Kernels Networks Training))

  defp load(folder, names) do
    for name <- names do
      Code.require_file("../workloads/#{folder}/#{Macro.underscore(name)}.exs", __DIR__)
      Module.concat(Bench.Workloads, name)
    end
  end

  defp timed(fun, client) do
    :erlang.garbage_collect()
    Rexla.Client.synchronize(client)
    start = System.monotonic_time(:nanosecond)
    result = fun.()
    Rexla.Client.synchronize(client)
    {(System.monotonic_time(:nanosecond) - start) / 1.0e9, result}
  end

  defp repeat(0, _calls, _all), do: :ok
  defp repeat(n, [], all), do: repeat(n, all, all)

  defp repeat(n, [call | calls], all) do
    call.()
    repeat(n - 1, calls, all)
  end

  # Threads spin for a while after their work, which would slow the next side.
  defp settle(tries) do
    {before, _} = :erlang.statistics(:runtime)
    Process.sleep(10)
    {now, _} = :erlang.statistics(:runtime)
    if now - before > 2 and tries > 1, do: settle(tries - 1)
  end

  defp atom_keys(%{} = map), do: Map.new(map, fn {k, v} -> {String.to_atom(k), atom_keys(v)} end)
  defp atom_keys(list) when is_list(list), do: Enum.map(list, &atom_keys/1)
  defp atom_keys(other), do: other
end

Bench.Worker.serve(hd(System.argv()))
