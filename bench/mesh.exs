# Programs on a mesh beside the same on one device: the time of a call, and what each device is sent.
# Run it with `scripts/bench mesh [FILTER...]`. Without several GPUs the CPU stands in for them. Its
# devices share the cores, so a ratio of 1 then means that the mesh adds no work.

Code.require_file("support.exs", __DIR__)
alias Rexla.{Client, Format, Sharding}

Application.put_env(:rexla, :clients, host: [device_count: 4])
Nx.global_default_backend({Rexla.Backend, client: :host})
client = Client.fetch!(if Client.device_count(:cuda) >= 2, do: :cuda, else: :host)
{rows, columns} = {%{0 => [0]}, %{1 => [0]}}
floats = &Nx.sin(Nx.iota(&1, type: :f32))

model =
  Axon.input("x")
  |> Axon.dense(1024, activation: :relu)
  |> Axon.dropout(rate: 0.1, seed: 1)
  |> Axon.dense(1024, activation: :relu)
  |> Axon.dense(16, activation: :softmax)

{init, step} = Axon.Loop.train_step(model, :categorical_cross_entropy, :adam, seed: 1)
batch = {floats.({2048, 768}), Nx.abs(floats.({2048, 16}))}
state = Rexla.jit_apply(init, [batch, Axon.ModelState.empty()], client: :host)
matrices = Nx.Defn.Composite.traverse(state, &if(Nx.rank(&1) == 2, do: rows))
layers = &Enum.reduce(1..4, &1, fn _, x -> x |> Nx.dot(&2) |> Nx.max(0) |> Nx.dot(&3) end)
weights = [floats.({1024, 4096}), floats.({4096, 1024})]
convolutions = &Enum.reduce(1..4, &1, fn _, x -> Nx.tanh(Nx.conv(x, &2, padding: :same)) end)
images = [floats.({8, 32, 64, 64}), floats.({32, 32, 3, 3})]

programs = [
  {"a mean of 8", &Nx.mean/1, [floats.({8})], [rows]},
  {"data parallel step", step, [batch, state], [rows, %{y_true: rows, y_pred: rows}]},
  {"fully sharded step", step, [batch, state], [rows, matrices]},
  {"tensor parallel, 1 row", layers, [floats.({1, 1024}) | weights], [%{}, columns, rows]},
  {"tensor parallel, 256 rows", layers, [floats.({256, 1024}) | weights], [%{}, columns, rows]},
  {"convolutions by batch", convolutions, images, [rows, %{}]},
  {"convolutions by height", convolutions, images, [%{2 => [0]}, %{}]},
  {"dropout", &Nx.multiply(&1, Nx.less(elem(Nx.Random.uniform(&2, shape: &1.shape), 0), 0.9)),
   [hd(images), Nx.Random.key(1)], [rows, %{}]},
  {"sort along the cut", &Nx.sort/1, [floats.({1_000_000})], [rows]}
]

time = fn call, devices ->
  clients = for id <- 0..(devices - 1), do: Client.fetch!(client: client, device_id: id)
  run = fn -> {call.(), Enum.each(clients, &Client.synchronize/1)} end
  Enum.min(for _ <- 1..20, do: elem(:timer.tc(run), 0))
end

table =
  for {name, fun, args, shardings} <- programs,
      System.argv() == [] or String.contains?(name, System.argv()),
      placed = Enum.map(args, &Nx.backend_copy(&1, {Rexla.Backend, client: client})),
      alone = time.(fn -> Rexla.jit_apply(fun, placed, client: client) end, 1),
      devices <- [2, 4, 8],
      devices <= client.device_count do
    mesh = %Nx.Mesh{name: "line", shape: {devices}}
    shards = Enum.zip_with(args, shardings, &Sharding.split(&1, mesh, &2, client: client))
    shards = Enum.zip_with(shards, & &1)
    sharded = Rexla.shard_jit(fun, mesh, input_shardings: shardings, client: client)
    together = time.(fn -> sharded.(shards) end, devices)
    %{transfers: transfers} = Rexla.explain(sharded, shards)

    [
      name,
      devices,
      Format.duration(alone),
      Format.duration(together),
      Float.round(alone / together, 2)
    ] ++
      [length(transfers), Format.bytes(Enum.sum_by(transfers, & &1.bytes))]
  end

heading = ["program", "devices", "on one", "on the mesh", "ratio", "transfers", "to each"]
IO.puts("#{client.description}, the best of 20 calls")
Enum.each(Format.table([heading | table], [:left | List.duplicate(:right, 6)]), &IO.puts/1)
