# Trains a CNN with batch norm and dropout on two devices, each of which takes half of every batch.
# Run it with `scripts/example data_parallel`. Without two GPUs, the CPU stands in for them.

Code.require_file("support.exs", __DIR__)

Application.put_env(:rexla, :clients, host: [device_count: 2])
Nx.global_default_backend({Rexla.Backend, client: :host})
client = if Rexla.Client.device_count(:cuda) >= 2, do: :cuda, else: :host

model =
  Axon.input("image", shape: {nil, 8, 8})
  |> Axon.reshape({:batch, 8, 8, 1})
  |> Axon.conv(16, kernel_size: 3, use_bias: false)
  |> Axon.batch_norm()
  |> Axon.relu()
  |> Axon.max_pool(kernel_size: 2)
  |> Axon.flatten()
  |> Axon.dropout(rate: 0.25, seed: 1)
  |> Axon.dense(32, activation: :relu)
  |> Axon.dense(4, activation: :softmax)

reference = Examples.reference("training.safetensors")

images =
  reference["images"] |> Nx.backend_copy(Nx.default_backend()) |> Nx.divide(128) |> Nx.subtract(1)

labels = reference["labels"] |> Nx.new_axis(1) |> Nx.equal(Nx.iota({4}))
epoch = Enum.zip(Nx.to_batched(images, 32), Nx.to_batched(labels, 32))
batches = epoch |> Stream.cycle() |> Enum.take(40)

# The step is written for whole batches, as it is for one device.
loss = &Axon.Losses.categorical_cross_entropy(&1, &2, reduction: :mean)

{init, step} =
  Axon.Loop.train_step(model, loss, Polaris.Optimizers.adam(learning_rate: 0.01), seed: 1)

first = Rexla.jit_apply(init, [hd(batches), Axon.ModelState.empty()], client: :host)
options = [client: client, precision: :highest]

# A batch is cut by rows. Each device has the whole state, but for its own rows of the last predictions.
mesh = %Nx.Mesh{name: "data", shape: {2}}
rows = %{0 => [0]}
state_sharding = %{y_true: rows, y_pred: rows}
sharded_step = Rexla.shard_jit(step, mesh, [input_shardings: [rows, state_sharding]] ++ options)
split = &Rexla.Sharding.split(&1, mesh, &2, client: client)
arguments = fn batch, states -> Enum.zip_with([split.(batch, rows), states], & &1) end

{on_two, states} =
  Enum.map_reduce(batches, split.(first, state_sharding), fn batch, states ->
    states = sharded_step.(arguments.(batch, states))
    {Nx.to_number(hd(states).loss), states}
  end)

{on_one, _} =
  Enum.map_reduce(batches, first, fn batch, state ->
    state = Rexla.jit_apply(step, [batch, state], options)
    {Nx.to_number(state.loss), state}
  end)

%{transfers: transfers} = Rexla.explain(sharded_step, arguments.(hd(batches), states))
sent = Enum.sum_by(transfers, & &1.bytes)
gradients = Examples.bytes(Axon.ModelState.trainable_parameters(first.model_state))

IO.puts([
  "Mean losses so far:" | Enum.map(Enum.take_every(on_two, 5), &:io_lib.format(" ~.3f", [&1]))
])

IO.puts("In a step each device sends #{sent} bytes, for #{gradients} bytes of gradients.")
Examples.check_close!("each step's loss beside one device's", on_two, on_one, 1.0e-5)
