// The `ringmend` executable: its flags, and nothing else.
#include <CLI/CLI.hpp>
#include <cstdlib>
#include <exception>
#include <iostream>
#include <string>
#include <vector>

#include "cli/bench.h"
#include "cli/launch/launch.h"
#include "server/daemon.h"
#include "server/settings.h"

namespace ringmend {
namespace {

constexpr char kExamples[] = R"(
Examples:
  ringmend run -n 4 -- python train.py --epochs 3
  ringmend run -n 2 --embedded --failure-timeout 10s -- ./trainer
  ringmend worker --rank 0 --peers 127.0.0.1:7400,127.0.0.1:7401 --socket /tmp/rank0.sock
  ringmend bench -n 4 --sizes 4K,1M,25M

Each setting is also a variable: RINGMEND_FAILURE_TIMEOUT stands for --failure-timeout.)";

// Who starts the ranks, and so who says which rank is which.
enum class Placement : uint8_t { kByUser, kByLauncher };

void AddSettings(CLI::App& command, Placement placement, SettingTexts& texts) {
  for (const SettingSpec& spec : SettingSpecs()) {
    const std::string name(spec.name);
    // Every user of a host can read a command line.
    if (name == "token") continue;
    if (placement == Placement::kByLauncher && (spec.per_rank || name == "peers")) continue;
    std::string help(spec.help);
    CLI::Option* option = nullptr;
    if (spec.value_name.empty()) {
      option = command.add_flag_callback(
          "--" + name, [&texts, name] { texts[name] = "true"; }, help);
    } else {
      if (!spec.fallback.empty()) help += " (default: " + std::string(spec.fallback) + ")";
      option = command.add_option_function<std::string>(
          "--" + name, [&texts, name](const std::string& text) { texts[name] = text; }, help);
      option->type_name(std::string(spec.value_name));
    }
    option->group("Settings");
  }
}

// Returns the option for the number of ranks.
CLI::Option* AddLaunchOptions(CLI::App& command, LaunchOptions& options) {
  CLI::Option* ranks = command.add_option("-n", options.ranks, "Number of ranks");
  ranks->type_name("N")->check(CLI::Range(1, static_cast<int>(kMaxPeers)).description(""));
  command.add_flag("--embedded", options.embedded,
                   "Host each worker in its trainer's process, and start no daemons");
  AddSettings(command, Placement::kByLauncher, options.settings);
  return ranks;
}

void AddBenchOptions(CLI::App& command, BenchOptions& options) {
  const CLI::Validator size = CLI::AsSizeValue(/*kb_is_1000=*/false).description("");
  command
      .add_option("--collective", options.collectives,
                  "all-reduce, all-gather, reduce-scatter, broadcast, reduce or all-to-all")
      ->type_name("LIST")
      ->delimiter(',');
  command.add_option("--dtype", options.dtypes, "Element types, such as float32,bfloat16")
      ->type_name("LIST")
      ->delimiter(',');
  command.add_option("--op", options.op, "Reduction")->capture_default_str();
  command.add_flag("--shared", options.shared, "Use buffers in shared memory");
  command.add_option("-b,--min-bytes", options.min_bytes, "First size of the sweep, such as 8")
      ->type_name("SIZE")
      ->transform(size);
  command.add_option("-e,--max-bytes", options.max_bytes, "Last size of the sweep, such as 128M")
      ->type_name("SIZE")
      ->transform(size);
  command.add_option("-f,--step-factor", options.step_factor, "Ratio of one size to the last")
      ->capture_default_str();
  command.add_option("--sizes", options.sizes, "Sizes in place of the sweep, such as 8,1M,25M")
      ->type_name("LIST")
      ->delimiter(',')
      ->transform(size);
  command.add_option("--seconds", options.seconds, "Time spent on each row")->capture_default_str();
  command.add_flag("--json", options.json, "Print one JSON object for each row");
}

int Complain(const char* command, absl::string_view message, int exit_code) {
  std::cerr << "ringmend " + std::string(command) + ": " + std::string(message) + "\n";
  return exit_code;
}

int Worker(const SettingTexts& texts, const std::string& socket) {
  const absl::StatusOr<Settings> settings = ParseSettings(WithEnvironment(texts));
  if (!settings.ok()) return Complain("worker", settings.status().message(), kUsageExitCode);
  const absl::Status status = RunDaemon(*settings, socket);
  if (status.ok()) return EXIT_SUCCESS;
  return Complain("worker", status.message(),
                  absl::IsInvalidArgument(status) ? kUsageExitCode : EXIT_FAILURE);
}

// Outside a job it starts one, whose ranks run the same command line.
int Bench(const BenchOptions& options, LaunchOptions launch, std::vector<std::string> arguments) {
  if (const std::string problem = CheckBenchOptions(options); !problem.empty()) {
    return Complain("bench", problem, kUsageExitCode);
  }
  if (std::getenv("RINGMEND_RANK") != nullptr || std::getenv("RINGMEND_WORKER") != nullptr) {
    for (const auto& [name, text] : launch.settings) {
      setenv(VariableOf(name).c_str(), text.c_str(), /*overwrite=*/1);
    }
    return RunBench(options);
  }
  launch.command = std::move(arguments);
  launch.command[0] = OwnExecutable();
  launch.prefix_stdout = false;
  return Launch(launch);
}

int Main(int argc, char** argv) {
  CLI::App app("Collectives for distributed training that never hang on a lost worker.",
               "ringmend");
  app.set_version_flag("--version", "ringmend " RINGMEND_VERSION);
  app.require_subcommand(0, 1);

  LaunchOptions job;
  CLI::App* run = app.add_subcommand("run", "Run a command once for each rank, on this host");
  AddLaunchOptions(*run, job)->required();
  run->add_option("COMMAND", job.command, "The trainer and its arguments, after --")->type_name("");
  run->positionals_at_end();

  SettingTexts settings;
  std::string socket;
  CLI::App* worker = app.add_subcommand("worker", "Serve one rank of a job as a daemon");
  worker->add_option("--socket", socket, "Unix socket for the trainer; @NAME leaves no file")
      ->type_name("PATH");
  AddSettings(*worker, Placement::kByUser, settings);

  BenchOptions benchmark;
  LaunchOptions bench_job{.ranks = 2};
  CLI::App* bench = app.add_subcommand("bench", "Time collectives over a sweep of sizes");
  AddLaunchOptions(*bench, bench_job)->capture_default_str();
  AddBenchOptions(*bench, benchmark);

  app.footer(kExamples);
  // CLI11 gives brackets and subcommand names a meaning, so it never sees what follows "--".
  const std::vector<std::string> arguments(argv, argv + argc);
  const auto dashes = std::find(arguments.begin(), arguments.end(), "--");
  try {
    app.parse(static_cast<int>(dashes - arguments.begin()), argv);
  } catch (const CLI::ParseError& error) {
    return app.exit(error) == 0 ? EXIT_SUCCESS : kUsageExitCode;
  }

  if (*run) {
    if (!job.command.empty() || arguments.end() - dashes < 2) {
      return Complain("run", "give the command after --, as in: ringmend run -n 2 -- ./trainer",
                      kUsageExitCode);
    }
    job.command.assign(dashes + 1, arguments.end());
    return Launch(job);
  }
  if (*worker && dashes == arguments.end()) return Worker(settings, socket);
  if (*bench && dashes == arguments.end()) return Bench(benchmark, bench_job, arguments);
  std::cerr << app.help();
  return kUsageExitCode;
}

}  // namespace
}  // namespace ringmend

int main(int argc, char** argv) try {
  return ringmend::Main(argc, argv);
} catch (const std::exception& error) {
  std::cerr << "ringmend: " << error.what() << '\n';
  return EXIT_FAILURE;
}
