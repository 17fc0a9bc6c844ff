# Trains an MLP, a CNN and an LSTM with Axon.Loop to tell which way a line in a noisy image runs.
# Run it with `scripts/example training`.

Code.require_file("support.exs", __DIR__)

Logger.configure(level: :info)
Nx.global_default_backend(Rexla.Backend)

input = Axon.input("image", shape: {nil, 8, 8})

networks = [
  mlp: input |> Axon.flatten() |> Axon.dense(24, activation: :relu, name: "hidden"),
  cnn:
    input
    |> Axon.reshape({:batch, 8, 8, 1})
    |> Axon.conv(8, kernel_size: 3, use_bias: false, name: "conv")
    |> Axon.batch_norm(name: "norm")
    |> Axon.relu()
    |> Axon.max_pool(kernel_size: 2)
    |> Axon.flatten()
    |> Axon.dropout(rate: 0.25, seed: 1),
  lstm:
    input
    |> Axon.lstm(12, recurrent_initializer: :zeros, name: "lstm")
    |> elem(0)
    |> Axon.nx(& &1[[.., -1]])
]

reference = Examples.reference("training.safetensors")
images = reference["images"] |> Nx.backend_copy(Rexla.Backend) |> Nx.divide(128) |> Nx.subtract(1)
labels = reference["labels"] |> Nx.new_axis(1) |> Nx.equal(Nx.iota({4}))
batches = Enum.zip(Nx.to_batched(images, 32), Nx.to_batched(labels, 32))

# The weights that PyTorch started from. Axon.ModelState.empty() would give random ones.
first_weights = fn network ->
  for {name, weight} <- reference, [^network | path] <- [String.split(name, ".")], reduce: %{} do
    weights -> put_in(weights, Enum.map(path, &Access.key(&1, %{})), weight)
  end
end

loss = &Axon.Losses.categorical_cross_entropy(&1, &2, reduction: :mean)

for {name, network} <- networks do
  trainer =
    network
    |> Axon.dense(4, activation: :softmax, name: "output")
    |> Axon.Loop.trainer(loss, Polaris.Optimizers.adam(learning_rate: 0.01), log: 0)
    |> Axon.Loop.metric(loss, "epoch's loss")
    |> Axon.Loop.metric(:accuracy)

  # A trainer returns the weights alone. This one returns its whole state, which has the metrics.
  %{metrics: metrics} =
    Axon.Loop.run(
      %{trainer | output_transform: & &1},
      batches,
      Axon.ModelState.new(first_weights.("#{name}")),
      epochs: 8,
      compiler: Rexla,
      precision: :highest
    )

  losses = for epoch <- 0..7, do: Nx.to_number(metrics[epoch]["epoch's loss"])
  accuracy = round(Nx.to_number(metrics[7]["accuracy"]) * 100)
  IO.puts("\n#{name}: #{accuracy}% right in the last epoch")
  IO.puts(["Losses: " | Enum.map(losses, &:io_lib.format(" ~.3f", [&1]))])

  expected = Nx.to_list(reference["losses.#{name}"])
  Examples.check_close!("each epoch's loss beside PyTorch's", losses, expected, 1.0e-4)
end
