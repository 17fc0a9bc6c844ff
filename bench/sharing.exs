# How the host's cores are shared: how long a killed caller's run goes on, what a short call takes
# beside long ones, and how evenly long ones advance. It fails if a run lasts 100 ms after its
# caller, or the short call takes 250 ms beside 32 others.
#
#     scripts/mix run bench/sharing.exs [kill] [share]
defmodule Sharing do
  @moduledoc false

  alias Rexla.{Buffer, Executable, Native}

  def compile(parameters, body, graphs \\ "") do
    text = "#{graphs}\ngraph main(#{parameters}) {\n#{body}\nreturn %y\n}"
    executable = text |> String.replace(";", "\n") |> Executable.compile(client: :host)
    inputs = Enum.map(executable.inputs, &noise/1)
    fn -> executable |> Executable.run(inputs) |> Enum.each(&Buffer.deallocate/1) end
  end

  # Floats from 0 to 1, whatever the type. The odd period leaves a matrix of full rank.
  defp noise({type, shape} = spec) do
    bytes = Buffer.bytes(spec)

    block =
      for _ <- 1..min(div(bytes, 4), 1_000_003),
          into: "",
          do: <<:rand.uniform()::float-32-little>>

    data = block |> :binary.copy(div(bytes, byte_size(block)) + 1) |> binary_part(0, bytes)
    Buffer.from_binary(data, type, shape, client: :host)
  end

  def start(count, run),
    do: for(_ <- 1..count//1, do: spawn(fn -> Stream.run(Stream.repeatedly(run)) end))

  @doc "The milliseconds from killing the processes until no long run is left."
  def kill(pids) do
    time(fn ->
      Enum.each(pids, &Process.exit(&1, :kill))
      await_idle()
    end)
  end

  def time(fun), do: elem(:timer.tc(fun), 0) / 1000

  defp await_idle do
    if Native.long_runs() != {:ok, {0, 0}}, do: Process.sleep(1) && await_idle()
  end
end

parts = with [] <- System.argv(), do: ~w(kill share)
IO.puts(Rexla.Client.fetch!(:host).description)
factor = &"%f = #{&1} %x\n%y = result %f index=1"

row_sum =
  {"%x: f32[200000]",
   "%c = reshape %x : f32[200000,1]\n%d = subtract %c, %x\n%e = exp %d\n%y = sum %e axes=[1]"}

attention = """
%s = dot %x, %x left=[1] right=[1]; %m = reduce_max %s axes=[1]; %c = reshape %m : f32[60000,1]
%d = subtract %s, %c; %e = exp %d; %t = sum %e axes=[1]; %u = reshape %t : f32[60000,1]
%w = divide %e, %u; %y = dot %w, %x left=[1] right=[0]
"""

programs = [
  {"16 row sums over 200,000 points", 16, row_sum},
  {"one sum of 2^40 terms", 1, {"", "%i = iota : f64[#{2 ** 40}]\n%y = sum %i"}},
  {"elementwise, 10^8", 1, {"%x: f32[100000000]", "%y = pow %x, %x"}},
  {"GEMM, 6000", 1, {"%x: f32[6000,6000]", "%y = dot %x, %x left=[1] right=[0]"}},
  {"convolution", 1, {"%x: f32[8,256,128,128], %k: f32[256,256,5,5]", "%y = conv %x, %k"}},
  {"attention, 60,000 keys", 1, {"%x: f32[60000,64]", attention}},
  {"sort, 5 x 10^7", 1, {"%x: f32[50000000]", "%y = sort %x"}},
  {"top 3 x 10^6 of 5 x 10^7", 1, {"%x: f32[50000000]", "%y = sort %x count=3000000"}},
  {"scan, 10^8", 1, {"%x: f32[20,5000000]", "%y = cumulative %x op=sum axis=0"}},
  {"scatter, 5 x 10^7", 1,
   {"%x: f32[9,1], %at: s64[50000000], %u: f32[50000000,1]",
    "%y = scatter_rows %x, %at, %u add=true"}},
  {"FFT, 2^25", 1, {"%x: c64[#{2 ** 25}]", "%y = fft %x"}},
  {"FFT, the prime 10,000,019", 1, {"%x: c64[10000019]", "%y = fft %x"}},
  {"Cholesky, 8000", 1, {"%x: f32[8000,8000]", "%y = cholesky %x"}},
  {"solve, 6000", 1, {"%x: f32[6000,6000]", "%y = solve %x, %x"}},
  {"QR, 4000", 1, {"%x: f32[4000,4000]", factor.("qr")}},
  {"QR, 2,000,000 x 20", 1, {"%x: f32[2000000,20]", factor.("qr")}},
  {"eigh, 2000", 1, {"%x: f32[2000,2000]", factor.("eigh")}},
  {"SVD, 3000", 1, {"%x: f32[3000,3000]", factor.("svd")}}
]

kills =
  for {name, count, {parameters, body}} <- programs, "kill" in parts do
    run = Sharing.compile(parameters, body)

    times =
      for delay <- [40, 110, 230, 470, 900] do
        pids = Sharing.start(count, run)
        Process.sleep(delay)
        Sharing.kill(pids)
      end

    :erlang.garbage_collect()
    :io.format("~-36s gone after at most ~6.1f ms~n", [name, Enum.max(times)])
    Enum.max(times) < 100
  end

loop = """
graph test(%x: f32[256,256], %n: u8[]) {
  return %n
}
graph body(%x: f32[256,256], %n: u8[]) {
  %p = dot %x, %x left=[1] right=[0]; %y = tanh %p; %m = any %y
  return %y, %m
}
"""

shares =
  if "share" in parts do
    short = Sharing.compile("%x: f32[1024,1024]", "%y = dot %x, %x left=[1] right=[0]")
    sums = Sharing.compile(elem(row_sum, 0), elem(row_sum, 1))
    start = "%n = any %x; %l = while %x, %n test=@test body=@body; %y = result %l index=0"
    loops = Sharing.compile("%x: f32[256,256]", start, loop)
    svds = Sharing.compile("%x: f32[1500,1500]", factor.("svd"))

    verdicts =
      for {name, count, run} <- [
            {"nothing", 0, sums},
            {"1 row sum", 1, sums},
            {"32 row sums", 32, sums},
            {"32 loops", 32, loops},
            {"32 SVDs", 32, svds},
            {"300 row sums", 300, sums}
          ] do
        pids = Sharing.start(count, run)
        Process.sleep(500)
        times = Enum.sort(for _ <- 1..21, do: Sharing.time(short))
        columns = [name, Enum.at(times, 10), List.last(times), Sharing.kill(pids)]

        :io.format(
          "GEMM of 1024 beside ~-14s median ~6.1f ms, most ~6.1f ms; killed in ~5.1f ms~n",
          columns
        )

        count > 32 or List.last(times) < 250
      end

    even =
      Sharing.compile(
        String.replace(elem(row_sum, 0), "200000", "40000"),
        String.replace(elem(row_sum, 1), "200000", "40000")
      )

    alone = Sharing.time(even)

    times =
      Task.await_many(for(_ <- 1..8, do: Task.async(fn -> Sharing.time(even) end)), :infinity)

    :io.format("8 equal runs of ~.1f ms end after ~.1f to ~.1f ms~n", [
      alone,
      Enum.min(times),
      Enum.max(times)
    ])

    verdicts
  end

if not Enum.all?(kills ++ List.wrap(shares)), do: System.halt(1)
