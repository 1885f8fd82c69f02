// CPU quotas and memory limits, read from made-up trees of /proc and /sys.
#include "os/cgroup.hpp"

#include <gtest/gtest.h>

#include <climits>
#include <filesystem>
#include <fstream>

#include "os/process.hpp"

namespace instep::test {
namespace {

class Cgroup : public testing::Test {
 protected:
  Cgroup() { mount("/", "/", "ext4 /dev/sda1 rw"); }
  ~Cgroup() override { std::filesystem::remove_all(root); }

  void write(const std::string& path, const std::string& text,
             std::ios::openmode mode = std::ios::trunc) const {
    std::filesystem::create_directories(std::filesystem::path(root + path).parent_path());
    std::ofstream(root + path, mode) << text << "\n";
  }

  void mount(const std::string& top, const std::string& point, const std::string& kind) const {
    write("/proc/self/mountinfo", "30 24 0:26 " + top + " " + point + " rw shared:4 - " + kind,
          std::ios::app);
  }

  void mount_v2(const std::string& top = "/") const {
    mount(top, "/sys/fs/cgroup", "cgroup2 cgroup2 rw,nsdelegate");
  }

  void join(const std::string& lines) const { write("/proc/self/cgroup", lines); }

  void v2_quota(const std::string& folder, const std::string& text) const {
    write("/sys/fs/cgroup" + folder + "/cpu.max", text);
  }

  void v1_quota(const std::string& folder, int quota, int period = 100'000) const {
    write("/sys/fs/cgroup" + folder + "/cpu.cfs_quota_us", std::to_string(quota));
    write("/sys/fs/cgroup" + folder + "/cpu.cfs_period_us", std::to_string(period));
  }

  [[nodiscard]] int limit() const { return os::cgroup_cpu_limit(root); }

  const std::string root =
      testing::TempDir() + "instep-cgroup-" + std::to_string(os::random_number());
};

TEST_F(Cgroup, AvailableMemoryIsTheLeastThatTheHostAndAnyGroupHaveLeft) {
  write("/proc/meminfo", "MemTotal: 900 kB\nMemAvailable: 70 kB\nSwapFree: 30 kB");
  mount_v2();
  mount("/", "/sys/fs/cgroup/memory", "cgroup cgroup rw,memory");
  join("0::/pod/job\n4:memory:/old");
  write("/sys/fs/cgroup/pod/job/memory.max", "max");
  EXPECT_EQ(os::available_memory(root), 102'400);
  write("/sys/fs/cgroup/pod/memory.max", "9000");
  write("/sys/fs/cgroup/pod/memory.stat", "anon 1000\nfile 7000\nshmem 500\nanon_thp 1");
  EXPECT_EQ(os::available_memory(root), 7500);
  write("/sys/fs/cgroup/memory/old/memory.limit_in_bytes", "5000");
  write("/sys/fs/cgroup/memory/old/memory.stat", "rss 1\ntotal_rss 4000\ntotal_shmem 2000");
  EXPECT_EQ(os::available_memory(root), 0);
}

TEST_F(Cgroup, NoFilesMeanNoLimit) {
  EXPECT_EQ(os::cgroup_cpu_limit(root + "/missing"), INT_MAX);
  mount_v2();
  EXPECT_EQ(limit(), INT_MAX);
  join("0::/job");
  EXPECT_EQ(limit(), INT_MAX);
}

TEST_F(Cgroup, AQuotaIsRoundedDownToWholeCpusButNotToNone) {
  mount_v2();
  join("0::/");
  for (const auto& [text, cpus] : {std::pair{"400000 100000", 4},
                                   {"299999 100000", 2},
                                   {"150000 50000", 3},
                                   {"1000 100000", 1},
                                   {"17592186044415 1000", INT_MAX},
                                   {"max 100000", INT_MAX},
                                   {"200000 0", INT_MAX},
                                   {"200000", INT_MAX},
                                   {"", INT_MAX}}) {
    v2_quota("", text);
    EXPECT_EQ(limit(), cpus) << text;
  }
}

TEST_F(Cgroup, TheSmallestQuotaOnTheWayUpCounts) {
  mount_v2();
  join("0::/slice/job/step/task");
  v2_quota("/slice", "800000 100000");
  v2_quota("/slice/job", "300000 100000");
  v2_quota("/slice/job/step", "max 100000");
  v2_quota("/slice/other", "100000 100000");
  v2_quota("/slice/job/step/task/child", "100000 100000");
  EXPECT_EQ(limit(), 3);
  v2_quota("/slice/job/step/task", "200000 100000");
  EXPECT_EQ(limit(), 2);
}

TEST_F(Cgroup, VersionOneIsFoundAmongOtherControllersAndBesideVersionTwo) {
  mount("/", "/sys/fs/cgroup/unified", "cgroup2 cgroup2 rw");
  mount("/", "/sys/fs/cgroup/cpuset", "cgroup cgroup rw,cpuset");
  mount("/", "/sys/fs/cgroup/cpu,cpuacct", "cgroup cgroup rw,cpu,cpuacct");
  join("5:cpuset:/other\n4:cpu,cpuacct:/job/step\n1:name=systemd:/other\n0::/other");
  v1_quota("/cpuset/job", 100'000);
  v1_quota("/cpu,cpuacct/other", 100'000);
  v1_quota("/cpu,cpuacct", -1);
  v1_quota("/cpu,cpuacct/job/step", -1);
  EXPECT_EQ(limit(), INT_MAX);
  v1_quota("/cpu,cpuacct/job", 250'000, 50'000);
  EXPECT_EQ(limit(), 5);
}

TEST_F(Cgroup, AContainersMountMayStartAtASubgroup) {
  mount("/docker/abc", "/sys/fs/cgroup/cpu", "cgroup cgroup rw,cpuacct,cpu");
  v1_quota("/cpu", 600'000);
  v1_quota("/cpu/inner", 400'000);
  v1_quota("/cpu/docker/abc", 100'000);  // A subgroup that only has the same name.
  v1_quota("", 100'000);                 // Above the mount.
  join("3:cpuacct,cpu:/docker/abc");
  EXPECT_EQ(limit(), 6);
  join("3:cpuacct,cpu:/docker/abc/inner");
  EXPECT_EQ(limit(), 4);
  join("3:cpuacct,cpu:/docker/abcdef");
  EXPECT_EQ(limit(), INT_MAX);
  join("3:cpuacct,cpu:/docker");
  EXPECT_EQ(limit(), INT_MAX);
}

TEST_F(Cgroup, ANamespacesQuotaDoesNotBindAProcessThatWasMovedOutOfIt) {
  mount_v2();
  v2_quota("", "200000 100000");
  join("0::/init.scope");
  EXPECT_EQ(limit(), 2);
  join("0::/../other");
  EXPECT_EQ(limit(), INT_MAX);
}

TEST_F(Cgroup, AMountFromOutsideTheNamespaceGivesOnlyWhatIsKnownToBind) {
  mount_v2("/..");
  v2_quota("", "700000 100000");
  v2_quota("/job", "200000 100000");
  join("0::/job");  // Below the namespace's root, whose own name is hidden.
  EXPECT_EQ(limit(), 7);
  join("0::/../job");
  EXPECT_EQ(limit(), 2);
}

TEST_F(Cgroup, OfSeveralMountsTheOneThatShowsMoreAncestorsCounts) {
  mount_v2("/pod/container");
  mount("/", "/host/cgroup", "cgroup2 none rw");
  join("0::/pod/container");
  v2_quota("", "800000 100000");
  write("/host/cgroup/pod/cpu.max", "300000 100000");
  EXPECT_EQ(limit(), 3);
}

TEST_F(Cgroup, NamesMayHoldSpacesBackslashesAndColons) {
  mount(R"(/a\134x2db\040-\040c)", R"(/my\040groups)", "cgroup2 cgroup2 rw");
  join(R"(0::/a\x2db - c/pod:cri:1)");
  write("/my groups/pod:cri:1/cpu.max", "500000 100000");
  EXPECT_EQ(limit(), 5);
}

TEST_F(Cgroup, LinesThatMakeNoSenseAreSkipped) {
  write("/proc/self/mountinfo", "\nnonsense\n1 2 - cgroup2 none rw\n1 2 0:1 / /a rw - ");
  mount("/\\", "/b\\04", "cgroup2 none rw");
  mount_v2();
  join("nonsense\n\n7:\n0::/job");
  v2_quota("/job", "200000 100000");
  EXPECT_EQ(limit(), 2);
}

TEST_F(Cgroup, UsableCoresAreBoundByTheQuotaAndByTheAffinityMask) {
  const cpu_set_t cpus = os::allowed_cpus();
  mount_v2();
  join("0::/");
  v2_quota("", "1000000000 100000");
  EXPECT_EQ(os::usable_cores(root), CPU_COUNT(&cpus));
  v2_quota("", "100000 100000");
  EXPECT_EQ(os::usable_cores(root), 1);
}

}  // namespace
}  // namespace instep::test
