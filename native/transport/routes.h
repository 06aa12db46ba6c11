// The paths to one peer: finding them, noticing their loss, and finding them again.
#pragma once

#include <list>
#include <set>

#include "handshake.h"
#include "path.h"

namespace gpupath::transport {

struct WayReport {
  Lane lane;
  Way way;
  int live_paths;
};

class Routes : Pinned {
 public:
  // `lose` is given each path that goes silent or closes, to take its chunks.
  Routes(Local& local, const Card& peer, PeerView& view, std::function<void(Path&)> lose);

  enum class Need { kNone, kOnePath, kAllPaths };
  // True while anything is awaited.
  bool tick(Moment now, Need need);

  // How long a path has been needed, and none has answered.
  Duration cut_off_for(Moment now) const { return now - cut_off_at_.value_or(now); }
  std::vector<WayReport> report() const;
  std::string describe() const;

  Card card;
  std::list<Path> paths;
  std::vector<Way> planned_ways;  // Empty if any will do.
  bool is_gone = false;

 private:
  struct Search {
    Lane lane;
    bool is_last_resort;
    int tries_left;
    bool has_tried = false;
    Moment next_at = {};
    std::optional<Moment> lost_at = {};
    std::set<Way> ways = {};  // All that have ever carried a path.
    bool was_refused = false;
    std::string failure = {};
  };

  void lay_lanes();
  Search& search_of(Lane lane);
  int count_live(Lane lane, std::optional<Way> way = {}) const;
  int paths_wanted(Lane lane, Way way) const;
  void collect_dials(Moment now);
  void adopt(Dial& dial, Search& search);
  void watch_paths(Moment now);
  void prune(const Search& search);
  void dial(Search& search, Moment now, Need need, bool is_cut_off);
  bool lacks_a_way(const Search& search) const;

  Local& local_;
  PeerView& view_;
  const std::function<void(Path&)> lose_;
  std::vector<Search> searches_;
  std::list<Dial> dials_;
  std::optional<Moment> cut_off_at_;
};

}  // namespace gpupath::transport
